"""Each fast path against its plain reference."""

import copy
import os
import subprocess
import sys
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import one_hot_table, overlapping
from scipy import optimize, sparse
from sklearn import svm as libsvm

import torchsvm
from torchsvm.data import ArrayDataset
from torchsvm.functional import hinge_losses
from torchsvm.functional.strategies import STRATEGIES
from torchsvm.linalg import (
    full_precision,
    has_integer_product,
    large_empty,
    product,
    sparse_product,
    times,
)
from torchsvm.nn.svm import SVM, KernelBasis
from torchsvm.settings import Settings
from torchsvm.solvers import make_solver
from torchsvm.solvers.exact import training_rows
from torchsvm.solvers.exact.batch_step import batch_step, momentum_step
from torchsvm.solvers.exact.problems import Duals
from torchsvm.solvers.exact.splitting import damped_inverse, splitting_step
from torchsvm.solvers.plan import make_plan
from torchsvm.solvers.sgd import setup
from torchsvm.solvers.sgd.transfer import ResidentDataset
from torchsvm.tasks import Classification
from torchsvm.tasks.task import StackLimits
from torchsvm.tiles import eight_bit
from torchsvm.tiles.dense import dense_tiles
from torchsvm.tiles.scorer import Scorer
from torchsvm.tiles.sparse import SparseTiles

KERNELS = [
    torchsvm.RBFKernel(0.05),
    torchsvm.LinearKernel(),
    torchsvm.PolynomialKernel(0.1, 2, 1.0),
    torchsvm.SigmoidKernel(0.1, -0.5),
    torchsvm.LaplacianKernel(0.05),
]


@pytest.mark.parametrize("stack", [(), (1,), (3,)])
@pytest.mark.parametrize("rows", [3, 400])
def test_product(stack, rows, device):
    a, b = torch.randn(*stack, rows, 40, device=device), torch.randn(*stack, 300, 40, device=device)
    expected = (a.double() @ b.double().mT).clamp(-3, 2).float()
    torch.testing.assert_close(product(a, b, clamp=(-3.0, 2.0)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("rows", [1, 64])
def test_product_with_a_transposed_matrix(rows):
    a, b = torch.randn(rows, 1024), torch.randn(1024, 512)
    torch.testing.assert_close(product(a, b.T), a @ b, atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float64])
def test_large_tensors_are_aligned_and_writable(dtype):
    tensor = large_empty(4099, 1031, like=torch.zeros(1, dtype=dtype)).fill_(1)
    assert tensor.data_ptr() % 64 == 0
    assert (tensor.dtype, tensor.sum()) == (dtype, 4099 * 1031)


def test_sparse_products(device):
    a = sparse.hstack(
        [np.ones((90, 2)), sparse.random_array((90, 900), density=0.02, rng=0)]
    ).tocsr()
    a, like = sparse.csr_array(a), torch.zeros(0, dtype=torch.float64, device=device)
    dense = torch.as_tensor(a.toarray(), device=device)
    for rows in (2, 30):
        torch.testing.assert_close(sparse_product(a[:rows], a, like), dense[:rows] @ dense.T)
    torch.testing.assert_close(times(a, dense.T), dense @ dense.T)


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: type(kernel).__name__)
@pytest.mark.parametrize("is_sparse", [False, True])
def test_tiles_match_the_kernel(kernel, is_sparse):
    x, z, coef = torch.randn(700, 9), torch.randn(300, 9), torch.randn(2, 300)
    tiles = (SparseTiles if is_sparse else dense_tiles)(kernel, z.mean(0))
    tiles.size = 1 << 14
    result = tiles.expand(coef, tiles.as_centres(tiles.embed(z)), tiles.embed(x))
    torch.testing.assert_close(result, coef @ kernel(z, x), atol=1e-3, rtol=1e-4)


def in_bytes(kernel, x, may_round):
    found = ((tiles, tiles.embed(x)) for tiles in eight_bit.byte_tiles(kernel, x, may_round))
    return next((pair for pair in found if pair[1] is not None), None)


needs_integers = pytest.mark.skipif(
    not has_integer_product(torch.device("cpu")), reason="this CPU has no fast int8 product"
)


@needs_integers
@pytest.mark.parametrize("width", [64, 131])
@pytest.mark.parametrize(("steps", "low", "high"), [(1, 0, 1), (255, 0, 1), (15, -3, 5)])
def test_lossless_bytes_match_the_kernel(steps, low, high, width):
    levels = np.random.default_rng(0).integers(steps + 1, size=(300, width))
    levels[0], levels[1] = 0, steps  # the farthest two rows can be
    x = (low + levels * (high - low) / steps).astype(np.float32)
    kernel = torchsvm.RBFKernel(float(1 / (width * x.var())))
    tiles, rows = in_bytes(kernel, x, may_round=False)
    expected = kernel.double()(*[torch.from_numpy(x).double()] * 2).float()
    torch.testing.assert_close(tiles.tile(tiles.as_centres(rows), rows), expected)
    stack = rows.unflatten(0, (3, 100))
    torch.testing.assert_close(tiles.tile(stack, tiles.as_centres(stack))[2], expected[200:, 200:])


@pytest.mark.parametrize("stray", [0.5, 0.999, 300.0, 1e9])
def test_one_value_between_the_levels_is_not_lossless(stray, monkeypatch):
    monkeypatch.setattr(eight_bit, "has_integer_product", lambda _: True)  # no product is taken
    x = np.random.default_rng(0).integers(2, size=(9000, 64)).astype(np.float32)
    assert in_bytes(torchsvm.RBFKernel(0.1), x, may_round=False)[0].is_lossless
    x[8998, 3] = stray
    assert in_bytes(torchsvm.RBFKernel(0.1), x, may_round=False) is None


@needs_integers
@pytest.mark.parametrize("gamma", [0.02, 0.6])  # on each side of the limit for factors
@pytest.mark.parametrize("numbers", [0, 3])
@pytest.mark.parametrize("packed_rows", [600, 601])
def test_sums_over_flags_match_the_kernel(numbers, gamma, packed_rows, monkeypatch):
    monkeypatch.setattr(eight_bit, "PACKED_ROWS", packed_rows)
    (x, _), kernel, coef = (
        one_hot_table(600, numbers),
        torchsvm.RBFKernel(gamma),
        torch.randn(1, 2, 600),
    )
    tiles, rows = in_bytes(kernel, x, may_round=False)
    assert isinstance(tiles, eight_bit.FlagTiles) == bool(numbers)
    expected = coef.double() @ kernel.double()(*[torch.from_numpy(x).double()] * 2)
    found = tiles.expand(coef, tiles.as_centres(rows[None]), rows[None])
    torch.testing.assert_close(found, expected.float(), atol=2e-4, rtol=0)
    torch.testing.assert_close(tiles.expand(coef[0], tiles.as_centres(rows), rows), found[0])


@needs_integers
@pytest.mark.parametrize("stray", [None, 0.37, 2.0, -1.0, 1e30])
@pytest.mark.parametrize("numbers", [0, 3])
def test_predicting_in_bytes_changes_no_score(numbers, stray, monkeypatch):
    monkeypatch.setattr("torchsvm.tiles.compact.one_hot_tiles", lambda *_: None)
    svc, (x, _) = (
        torchsvm.SVC().fit(*one_hot_table(900, numbers)),
        one_hot_table(400, numbers, seed=1),
    )
    x[399, 50] = x[399, 50] if stray is None else stray
    scorer = Scorer(svc.module_)
    found = scorer(x)
    assert ("in_floats" in vars(scorer)) == (stray is not None)
    expected = svc.module_.double().column_scores(torch.from_numpy(x).double())
    torch.testing.assert_close(found.double(), expected.detach(), atol=1e-4, rtol=0)


@needs_integers
@pytest.mark.parametrize("width", [64, 301])
def test_rounded_bytes_are_close_despite_a_large_column(width):
    x = torch.randn(400, width) * torch.tensor([20.0] + [1] * (width - 1)) + 3
    kernel = torchsvm.RBFKernel(float(1 / (width * x.var())))
    tiles, rows = in_bytes(kernel, x.numpy(), may_round=True)
    assert not tiles.is_lossless
    assert (tiles.tile(tiles.as_centres(rows), rows) - kernel(x, x)).abs().mean() < 2e-3


def solver_for(x, y, dtype=torch.float32, **settings):
    data, task = ArrayDataset(x, y, y.max() + 1), Classification(list(range(y.max() + 1)))
    return make_plan(Settings(**settings), task, data, dtype), data, torch.device("cpu")


def rounding_solver(x, y, C, gamma):
    plan, *rest = solver_for(x, y, C=C, gamma=gamma, tol=0.03)
    return make_solver(replace(plan, dtype=torch.float32, kernel=plan.kernel.float()), *rest)


def duals_at_zero(task, y, C):
    cost, order = torch.full(y.shape, C, dtype=torch.float64), torch.arange(len(y))
    (make,) = task.dual_problems(y, cost.to(y.device), order.to(y.device), StackLimits(1000, 1000))
    stack = make()
    return Duals.of(stack, torch.zeros_like(stack.target), torch.zeros_like(stack.target))


@needs_integers
@pytest.mark.parametrize(("C", "gamma", "shows"), [(1, 3e-3, False), (1000, 3e-4, True)])
def test_rounding_is_undone_where_it_shows_and_resumes_exactly(C, gamma, shows, monkeypatch):
    monkeypatch.setattr(training_rows, "ROUNDING_WORK", 0)
    x, y = overlapping(2000, 2, 64)
    x = x.astype(np.float32)
    solver, states = rounding_solver(x, y, C, gamma), {}
    while not solver.done:
        states[solver.open.is_rounded] = copy.deepcopy(solver.state_dict())
        solver.step(next(solver.batches()))
    assert set(states) == ({True, False} if shows else {True})
    expected = libsvm.SVC(C=C, gamma=gamma).fit(x, y).decision_function(x)
    assert np.abs(Scorer(solver.machine().svm)(x)[:, 0].numpy() + expected).mean() < 0.03
    for state in states.values():
        resumed = rounding_solver(x, y, C, gamma)
        resumed.load_state_dict(state)
        while not resumed.done:
            resumed.step(next(resumed.batches()))
        assert torch.equal(resumed.coef, solver.coef)


@needs_integers
def test_saturating_integer_products_are_not_used():
    code = (
        "import torch; from torchsvm.linalg import has_integer_product; "
        "assert not has_integer_product(torch.device('cpu'))"
    )
    capped = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert subprocess.run([sys.executable, "-c", code], env=capped).returncode == 0


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("method", ["momentum", "splitting"])
def test_steps_reach_the_batchs_optimum(method, squared, device):
    x = torch.randn(40, 3, dtype=torch.float64)
    signs, gram = (x[:, 0] + torch.randn(40)).sign(), torch.exp(-torch.cdist(x, x).square())
    ridge = squared * 0.25 * np.eye(40)
    hessian, limit = gram.numpy() + ridge, np.inf if squared else 2
    expected = optimize.minimize(
        lambda c: (c @ hessian @ c / 2 - signs.numpy() @ c, hessian @ c - signs.numpy()),
        np.zeros(40),
        jac=True,
        bounds=[(0, limit) if sign > 0 else (-limit, 0) for sign in signs],
        tol=1e-14,
    ).x
    gram, signs = gram[None].to(device), signs.view(1, 1, -1).to(device)
    batch = duals_at_zero(Classification([0, 1], squared=squared), (signs.flatten() < 0).long(), 2)
    for _ in range(10):
        slope = signs - batch.coef @ gram
        if method == "momentum":
            batch.coef = momentum_step(batch, gram.clone(), slope, gram.sum(1, keepdim=True), 100)
        else:
            batch.coef = splitting_step(batch, gram, slope, gram.new_ones(1, 1, 1), 1e-6)
    np.testing.assert_allclose(batch.coef.flatten().cpu(), expected, atol=2e-3)


@pytest.mark.parametrize("rows", [0, 1, 7, 5000])
@pytest.mark.parametrize(
    "options",
    [{}, {"strategy": "ova"}, {"kernel": "linear"}, {"features": "fourier", "n_components": 32}],
)
def test_scorer_matches_the_module(rows, options, device):
    svm = torchsvm.SVC(device=device, **options).fit(*overlapping(600, 4)).module_
    x = torch.randn(rows, 6, dtype=svm.coef.dtype, device=device)
    torch.testing.assert_close(Scorer(svm)(x), svm.column_scores(x), atol=1e-3, rtol=1e-3)


def test_the_module_gives_the_same_scores_and_gradients_in_pieces(monkeypatch):
    svm = torchsvm.SVC().fit(*overlapping()).module_
    x, results = torch.randn(300, 6, dtype=svm.coef.dtype, requires_grad=True), []
    for values in (1 << 30, 1):
        monkeypatch.setattr("torchsvm.nn.svm.PIECE_VALUES", values)
        scores = svm.column_scores(x)
        results.append((scores, *torch.autograd.grad(scores.square().sum(), [x, svm.coef])))
    torch.testing.assert_close(*results)


def test_no_stray_tensor_in_the_module():
    basis = KernelBasis(torchsvm.RBFKernel(1.0), torch.zeros(6, 4))
    svm = SVM(4, 3, "ovo", basis, torch.zeros(6, 2), torch.zeros(3), [1, 2, 3]).to("meta")
    assert svm(torch.zeros(5, 4, device="meta")).shape == (5, 3)
    assert svm.penalty().is_meta


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"strategy": "crammer_singer"},
        {"kernel": "sigmoid"},
        {"kernel": "linear"},
        {"n_components": 20},
    ],
)
def test_no_stray_tensor_in_the_solvers(options):
    """A tensor made without the module's device would land on the meta device, and fail."""
    x, y = overlapping()
    arguments, rows = solver_for(x, y, torch.float64, **options), torch.from_numpy(x)
    with torch.device("meta"), torch.no_grad():
        solver = make_solver(*arguments)
        for batch in islice(solver.batches(), 40):
            solver.step(batch)
        assert np.mean(solver.machine().svm(rows).argmax(1).numpy() == y) > 0.5


@pytest.mark.parametrize("size", [5, 64, 200])
def test_damped_inverse_inverts(size, device):
    x = torch.randn(2, size, 8, device=device, dtype=torch.float64)
    rho = x.new_full((2, 1, 1), 0.1)
    expected = torch.linalg.inv(x @ x.mT + 0.1 * torch.eye(size, device=device, dtype=x.dtype))
    torch.testing.assert_close(damped_inverse(x @ x.mT, rho)[0], expected)


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_slopes_are_autograds(strategy, squared):
    task, labels = Classification(list(range(4)), strategy, squared), torch.randint(4, (50,))
    scores = torch.randn(50, task.outputs, requires_grad=True)
    expected = hinge_losses(scores, labels, strategy, squared)
    loss, slope = task.loss_and_slope(scores.detach().T, labels)
    torch.testing.assert_close(loss.sum(0), expected)
    torch.testing.assert_close(-slope.T, torch.autograd.grad(expected.sum(), scores)[0])


@given(
    point=st.lists(st.floats(-3, 3), min_size=4, max_size=4),
    strategy=st.sampled_from(["crammer_singer", "weston_watkins"]),
    squared=st.booleans(),
)
def test_joint_projection_is_the_nearest_feasible_point(point, strategy, squared):
    point = torch.tensor(point, dtype=torch.float64)
    duals = duals_at_zero(Classification(list(range(4)), strategy, squared), torch.tensor([0]), 0.7)
    ridge = np.zeros(4) if duals.ridge is None else duals.ridge.flatten().numpy()
    expected = optimize.minimize(
        lambda c: 2 * ((c - point.numpy()) ** 2).sum() + ridge @ c**2,
        np.zeros(4),
        bounds=optimize.Bounds(duals.lower.flatten(), duals.upper.flatten()),
        constraints={"type": "eq", "fun": np.sum},
        tol=1e-12,
    ).x
    found = duals.project(point.view(1, 4, 1), point.new_full((1, 1, 1), 2))
    np.testing.assert_allclose(found.flatten(), expected, atol=1e-4)


def test_resident_rows_are_the_datasets(device):
    x, y = overlapping()
    data, rows = ArrayDataset(x, y, 3, np.arange(len(y))), np.array([7, 2, 299])
    for found, expected in zip(
        ResidentDataset(data, device).take(rows), data.take(rows), strict=True
    ):
        np.testing.assert_array_equal(found.cpu(), expected)


def test_tf32_is_off_inside_and_restored():
    flags = torch.backends.cuda.matmul
    before, flags.fp32_precision = flags.fp32_precision, "tf32"
    try:
        with full_precision(torch.device("cuda")):
            assert flags.fp32_precision == "ieee"
        assert flags.fp32_precision == "tf32"
    finally:
        flags.fp32_precision = before


def test_landmarks_of_many_rows_are_the_same_every_time():
    rows = torch.randn(20_000, 28)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        first, *others = (setup._cluster(rows, 16) for _ in range(4))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(first, other) for other in others)


def test_a_badly_conditioned_float32_step_does_not_overshoot():
    x, signs = torch.randn(1, 512, 40) + 10, torch.randn(1, 1, 512).sign()
    gram, zeros, one = x @ x.mT, torch.zeros_like(signs), torch.ones(1, 1, 1)
    bounds = zeros.where(signs > 0, -torch.inf), zeros.where(signs < 0, torch.inf)
    duals = Duals(zeros, zeros, signs, *bounds, zeros + 0.05, sums_to_zero=False)
    coef, _ = batch_step(duals, gram.clone(), 0 * one, one, 0.005 * one, is_convex=True)
    scores = coef.double() @ gram.double()
    assert (coef * (scores / 2 + 0.025 * coef - signs)).sum() < -4000  # it starts at 0
