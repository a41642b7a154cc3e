"""Very many pairs of classes, and pairs that are dealt among processes."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
import torch
from problems import objective
from scipy import sparse
from sklearn import svm as libsvm
from sklearn.metrics import log_loss
from test_solver_parts import solver_for

import torchsvm
from torchsvm import SVC
from torchsvm.functional import strategies
from torchsvm.nn.coupling import couple
from torchsvm.settings import Settings
from torchsvm.solvers import Ranks, make_solver
from torchsvm.solvers.exact import descent, open_stack, small, solver, tiny, training_rows
from torchsvm.solvers.exact import solver as exact
from torchsvm.tasks.strategy_choice import choose_strategy


def blobs(sizes, features=6, noise=0.4, seed=0):
    centres = np.random.default_rng(0).normal(size=(len(sizes), features))
    rng = np.random.default_rng(seed + 1)
    y = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    return (centres[y] + noise * rng.normal(size=(len(y), features))).astype(np.float32), y


UNEQUAL = [1, 2, 3, 5, 8, 30] * 8


@pytest.mark.parametrize(
    ("options", "features", "form"),
    [
        ({}, 6, np.array),
        ({"C": 0.01}, 6, np.array),
        ({"C": 100, "class_weight": "balanced"}, 80, np.array),
        ({"kernel": "linear", "C": 10}, 3, np.array),
        ({"kernel": "poly", "coef0": 1}, 6, np.array),
        ({"kernel": "linear"}, 6, lambda x: sparse.csr_matrix(np.pad(x, ((0, 0), (0, 99))))),
    ],
)
def test_small_pairs_score_as_libsvms(options, features, form, device):
    (x, y), shape = blobs(UNEQUAL, features), {"decision_function_shape": "ovo"}
    svc = SVC(tol=1e-3, device=device, **options | shape).fit(form(x), y)
    x_dense = form(x).toarray() if sparse.issparse(form(x)) else x
    expected = libsvm.SVC(tol=1e-5, **options | shape).fit(x_dense, y).decision_function(x_dense)
    assert svc.converged_
    assert np.abs(svc.decision_function(form(x)) - expected).mean() < 2e-3


@pytest.mark.parametrize("options", [{"loss": "squared_hinge"}, {"kernel": "laplacian"}])
def test_small_pairs_reach_the_descents_objective(options, monkeypatch):
    x, y = blobs(UNEQUAL)
    weight, power, found = np.arange(len(y)) % 3, 1 + ("loss" in options), []
    for many in (0, np.inf):
        monkeypatch.setattr(small, "MANY_PROBLEMS", many)
        found.append(objective(SVC(tol=1e-3, **options).fit(x, y, weight), x, y, 1, power, weight))
    assert found[0] == pytest.approx(found[1], rel=1e-3)


@pytest.mark.parametrize(("kernel", "classes"), [("linear", 40), ("linear", 150), ("rbf", 150)])
def test_the_default_is_as_accurate_as_libsvm(kernel, classes):
    (x, y), test = blobs([8] * classes), blobs([6] * classes, seed=1)
    expected = libsvm.SVC(kernel=kernel).fit(x, y).score(*test)
    assert SVC(kernel=kernel).fit(x, y).score(*test) > expected - 0.01


@pytest.mark.parametrize("sizes", [[12] * 100, [2, 4, 8, 40] * 25])
def test_probabilities_are_nearly_those_that_new_rows_would_give(sizes):
    (x, y), (x_new, y_new) = blobs(sizes), blobs(sizes, seed=1)
    svc = SVC().fit(x, y)
    shares = svc.predict_proba(x_new)
    assert shares.max(1).mean() == pytest.approx(svc.score(x_new, y_new), abs=0.07)
    tempered = [shares**power for power in (0.5, 0.7, 1, 1.4, 2)]
    best = min(log_loss(y_new, each / each.sum(1, keepdims=True)) for each in tempered)
    assert log_loss(y_new, shares) < 1.1 * best


@pytest.mark.parametrize(
    ("classes", "weights", "is_exact", "memory_mb", "expected"),
    [
        (1000, None, True, 2048, "ovo"),
        (1000, 6, True, 2048, "ovo"),
        (1000, None, True, 64, "ova"),
        (100, 2048, False, 2048, "ovo"),
        (100, 2048, False, 100, "ova"),
        (20, 100_000, False, 2048, "ova"),
        (3, 100_000, False, 1, "ovo"),
    ],
)
def test_the_strategy_follows_the_cost(classes, weights, is_exact, memory_mb, expected):
    settings = Settings(kernel="linear", memory_mb=memory_mb)
    assert choose_strategy(settings, classes, weights, is_exact) == expected


def test_landmarks_keep_pairs_only_while_steps_on_all_of_them_are_cheap():
    assert [choose_strategy(Settings(), count, 2048, False) for count in (32, 33)] == ["ovo", "ova"]


def test_a_budget_too_small_for_the_pairs_still_fits():
    x, y = blobs([3] * 200, 20)
    svc = SVC(memory_mb=4).fit(x, y)
    assert svc.module_.strategy == "ova"
    assert svc.score(x, y) > 0.9


def test_votes_and_coupling_in_blocks_are_those_of_a_full_table(monkeypatch):
    monkeypatch.setattr(strategies, "CACHED_LEADS", 100)
    scores, table = torch.randn(5, 21), torch.zeros(5, 7, 7)
    first, second = pairs = strategies.class_pairs(7)
    table[:, first, second], table[:, second, first] = scores, -scores
    assert torch.equal(strategies.vote(scores, pairs, 7).round(), (table > 0).sum(2).float())
    torch.testing.assert_close(couple(scores, 7), -(-table).logsumexp(2))


def test_a_saved_model_is_the_same(tmp_path):
    x, y = blobs(UNEQUAL)
    svc = SVC().fit(x, y)
    svc.save(tmp_path)
    np.testing.assert_array_equal(torchsvm.load(tmp_path).predict_proba(x), svc.predict_proba(x))


def test_a_trial_computes_no_unseen_scores(monkeypatch):
    monkeypatch.delattr(open_stack, "unseen_scores")
    plan, data, device = solver_for(*blobs([30] * 3))
    assert make_solver(plan, data, device).trial(data).coef.any()


def on_ranks(size, work):
    """What `work` gives for each of so many ranks, which are threads."""
    board, barrier = [None] * size, threading.Barrier(size, timeout=10)

    def run(rank):
        def gathered(value):
            board[rank] = value
            barrier.wait()
            values = copy.deepcopy(board)
            barrier.wait()
            return values

        return work(Ranks(rank, size, from_first=lambda x: gathered(x)[0], gathered=gathered))

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


@pytest.mark.parametrize("sizes", [[150, 100, 60, 40, 40], UNEQUAL], ids=["large", "small"])
def test_dealt_stacks_resume_exactly_on_any_number_of_ranks(sizes, monkeypatch):
    monkeypatch.setattr(small, "MOST_ROUNDS", 12)  # so that some small pairs go on to a descent
    monkeypatch.setattr(tiny, "MOST_ROWS", 0)  # which then takes several steps
    monkeypatch.setattr(exact, "SHARED_STEP_WORK", 1.5 * descent.STEP_WORK)
    x, y = blobs(sizes)
    arguments = solver_for(x, y, C=10)

    def train(ranks, state=None, steps=None):
        solver = make_solver(*copy.deepcopy(arguments), ranks)
        if state is not None:
            solver.load_state_dict(copy.deepcopy(state))
        for batch in islice(solver.batches(), steps):
            solver.step(batch)
            if solver.done:
                break
        return solver.machine().svm, solver.state_dict(), solver.epoch_steps

    (whole, end, epoch), (other, _, other_epoch) = on_ranks(2, train)
    assert torch.equal(whole.coef, other.coef)
    assert epoch == other_epoch
    expected = libsvm.SVC(C=10).fit(x, y).predict(x)
    early, state, _ = on_ranks(2, lambda ranks: train(ranks, steps=2))[0]
    assert len(state["begun"]) > 0
    for svm, agreement in ((whole, 0.98), (early, 0.85)):
        assert np.mean(svm(torch.tensor(x)).argmax(1).numpy() == expected) > agreement
    for size in (1, 2, 3):
        _, cut, _ = on_ranks(size, lambda ranks: train(ranks, state, 1))[0]
        _, resumed, _ = on_ranks(size, lambda ranks, cut=cut: train(ranks, cut))[0]
        for name in exact.ExactSolver.SAVED:
            torch.testing.assert_close(resumed[name], end[name], rtol=0, atol=0, equal_nan=True)
        assert size != 2 or resumed["steps"] == end["steps"]


@pytest.mark.parametrize("options", [{}, {"loss": "squared_hinge"}, {"kernel": "linear"}])
def test_a_search_reads_one_gram_matrix_and_starts_warm(options, monkeypatch):
    (x, y), fills = blobs([12] * 50, features=40, noise=2), []
    fill = training_rows.fill_gram
    monkeypatch.setattr(training_rows, "fill_gram", lambda *a: (fills.append(1), fill(*a))[1])
    split = [(np.arange(400), np.arange(400, 600))]
    grid = {"C": [0.01, 0.3, 3]} | ({} if "kernel" in options else {"gamma": [0.001, 0.01]})
    result = torchsvm.tune(x, y, cv=split, tol=1e-3, **grid, **options)
    assert len(fills) == 1 + len(grid.get("gamma", [None]))
    monkeypatch.setattr(solver, "TABLED_WIDTH", 100)
    for one in result.candidates_:
        svc = SVC(C=one["C"], gamma=one["gamma"] or 1, tol=1e-3, **options).fit(x[:400], y[:400])
        assert one["accuracy"] == pytest.approx(svc.score(x[400:], y[400:]), abs=0.011)


def test_classes_that_share_a_tile_score_as_the_module_does():
    x, y = blobs([40] * 60, features=80, noise=3)
    model = SVC().fit(x, y).model_
    expected = model.svm.column_scores(torch.from_numpy(x))
    torch.testing.assert_close(model.scores(x), expected, atol=1e-4, rtol=0)
