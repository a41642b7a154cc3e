"""Every task under every solver, and through Lightning."""

import copy
import pickle
import warnings

import numpy as np
import onnxruntime
import pytest
import torch
from lightning.pytorch import Trainer
from problems import rings, waves
from scipy import sparse
from sklearn.metrics import f1_score, log_loss, r2_score, roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchsvm
from torchsvm import SVC, SVR, NuSVC, NuSVR, OneClassSVM, SVMDataModule, SVMModule
from torchsvm.solvers import pilot
from torchsvm.solvers.local import sizing
from torchsvm.training.quiet import QUIET_TRAINER

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning:torchsvm")
MODELS = {
    "exact": {},
    "local": {"features": "local", "n_components": 64},
    "newton": {"n_components": 200},
    "sgd": {"n_components": 200, "batch_size": 256},
    "fourier": {"features": "fourier", "n_components": 600},
}
models = pytest.mark.parametrize("options", MODELS.values(), ids=MODELS)
X, NUMBERS, LABELS = waves(5000)
NEW, NEW_NUMBERS, NEW_LABELS = waves(2000, seed=1)


@pytest.fixture(autouse=True)
def _small_cells(monkeypatch):
    monkeypatch.setattr(sizing, "FREE_WORK", 0)
    monkeypatch.setattr(pilot, "PILOT_ROWS", (2000, 2000))


@models
@pytest.mark.parametrize("loss", ["epsilon_insensitive", "squared_epsilon_insensitive"])
def test_regression(options, loss, device):
    targets, new = (np.c_[y, 1e-5 * x[:, 0] ** 2] for x, y in ((X, NUMBERS), (NEW, NEW_NUMBERS)))
    model = SVR(C=5, scale_target=True, loss=loss, device=device, **options).fit(X, targets)
    assert r2_score(new, model.predict(NEW), multioutput="raw_values").min() > 0.965
    module = model.module_(torch.from_numpy(NEW).to(device)).numpy(force=True)
    np.testing.assert_allclose(module / new.std(0), model.predict(NEW) / new.std(0), atol=2e-3)


@models
def test_regression_in_the_targets_own_units(options, device):
    model = SVR(C=5000, epsilon=100, device=device, **options).fit(X, NUMBERS)
    assert model.score(NEW, NEW_NUMBERS) > 0.975


@models
def test_nu_regression(options, device):
    model = NuSVR(C=5, nu=0.3, scale_target=True, device=device, **options).fit(X, NUMBERS)
    assert model.score(NEW, NEW_NUMBERS) > 0.975
    if not options:
        assert np.abs(model.dual_coef_).sum() / NUMBERS.std() / 5 / len(X) == pytest.approx(
            0.3, 0.1
        )
        return
    tube = model.model_.task.tube[0] * NUMBERS.std()
    assert np.mean(np.abs(model.predict(X) - NUMBERS) > tube) == pytest.approx(0.3, abs=0.06)


def test_nu_is_kept_where_loose_solutions_lag_behind_the_tube():
    model = NuSVR(C=5, nu=0.3, scale_target=True, random_state=8).fit(X, NUMBERS)
    used = np.abs(model.dual_coef_).sum() / NUMBERS.std() / 5 / len(X)
    assert used == pytest.approx(0.3, rel=0.06)


@models
def test_nu_classes(options, device):
    y = np.digitize(NUMBERS, [4300, 5700])
    model = NuSVC(nu=0.3, decision_function_shape="ovo", device=device, **options).fit(X, y)
    assert model.score(NEW, np.digitize(NEW_NUMBERS, [4300, 5700])) > 0.89
    if "local" not in options.values():  # cells fit their rows more closely
        margins = (model.decision_function(X)[:, 0] * (1 - 2 * y))[y < 2]
        assert np.mean(margins < 1) == pytest.approx(0.3, abs=0.05)


@models
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_multilabel(options, class_weight, device):
    model = SVC(C=5, class_weight=class_weight, device=device, **options).fit(X, LABELS)
    assert f1_score(NEW_LABELS, model.predict(NEW), average=None).min() > 0.85
    shares = model.predict_proba(NEW)
    assert log_loss(NEW_LABELS.ravel(), shares.ravel()) < 0.05
    np.testing.assert_allclose(shares.mean(0), NEW_LABELS.mean(0), atol=0.01)
    assert class_weight or ((shares > 0.5) == model.predict(NEW)).all()


@pytest.mark.parametrize(
    ("model", "gamma"),
    [*((name, 0.1) for name in MODELS), ("exact", 2), ("local", 2), ("newton", 2)],
)
def test_one_class(model, gamma, device):
    options = MODELS[model]
    x, new = rings(5000)[0], rings(1000, seed=1)[0]
    strays = np.random.default_rng(0).uniform(-4, 4, (1000, 2))
    exact = OneClassSVM(nu=0.1, gamma=gamma, tol=0.01).fit(x)
    model = OneClassSVM(nu=0.1, gamma=gamma, device=device, **options).fit(x)
    assert np.mean(model.predict(x) < 0) == pytest.approx(0.1, abs=0.03)
    areas = [
        roc_auc_score(np.arange(2000) < 1000, m.decision_function(np.r_[new, strays]))
        for m in (exact, model)
    ]
    assert areas[1] > areas[0] - 0.02
    assert model.offset_ == pytest.approx(exact.offset_, rel=0.2)


@pytest.mark.parametrize("tol", [0.02, 1e-5])
@pytest.mark.parametrize(("rows", "dtype"), [(5000, np.float32), (2800, np.float64)])
def test_one_class_converges_with_a_tight_tol(rows, dtype, tol, device):
    x = rings(rows)[0].astype(dtype)
    model = OneClassSVM(nu=0.1, gamma=2, tol=tol, device=device).fit(x)
    assert model.model_.about["converged"]


def test_a_linear_one_class_model_of_centred_rows_is_refused():
    with pytest.raises(ValueError, match="surround the origin"):
        OneClassSVM(kernel="linear", features="linear").fit(np.r_[X[:500], -X[:500]])


def test_rows_that_are_all_the_same():
    y = np.repeat([0, 1, 2], [1500, 900, 600])
    model = SVC(C=10, gamma=3).fit(np.zeros((3000, 2)), y)
    np.testing.assert_allclose(model.predict_proba([[0, 0]]), [[0.5, 0.3, 0.2]], atol=0.02)
    assert np.abs(model.dual_coef_).max() <= 10 * (1 + 1e-6)


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_copies_give_the_model_of_their_weights(layout, device):
    x, y = np.c_[X[:100], np.zeros((100, 40))], NUMBERS[:100] / 1000
    counts = np.random.default_rng(0).integers(1, 60, 100)
    copies = layout(x.repeat(counts, 0)), y.repeat(counts)
    fitted = [SVR(tol=1e-3, device=device).fit(*rows) for rows in (copies, (x, y, counts))]
    np.testing.assert_allclose(*(model.predict(x) for model in fitted), atol=5e-3)


CASES = {
    "regression": (lambda **o: SVR(scale_target=True, **o), NUMBERS),
    "two targets": (lambda **o: SVR(scale_target=True, **o), np.c_[NUMBERS + 1e9, X[:, 0]]),
    "multilabel": (SVC, LABELS),
    "one class": (lambda **o: OneClassSVM(nu=0.2, **o), LABELS),
}


@pytest.mark.parametrize(
    ("case", "model"),
    [
        *((case, "exact") for case in CASES),
        *((case, "local") for case in ("two targets", "multilabel")),
        *((case, "newton") for case in ("regression", "one class")),
    ],
)
def test_saving_pickling_and_onnx(case, model, tmp_path):
    make, y = CASES[case]
    fitted = make(**MODELS[model]).fit(X[:2500], y[:2500])
    fitted.save(tmp_path)
    expected = fitted.predict(NEW[:200])
    for again in (torchsvm.load(tmp_path), pickle.loads(pickle.dumps(fitted))):
        assert (type(again), again.get_params()) == (type(fitted), fitted.get_params())
        np.testing.assert_array_equal(again.predict(NEW[:200]), expected)
    fitted.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    first, *rest = session.run(None, {"input": NEW[:200]})
    assert first.shape == expected.shape
    assert (np.abs(first - expected) <= 1e-3 * expected.std(0)).all()
    if case == "multilabel":
        np.testing.assert_allclose(rest[1], fitted.predict_proba(NEW[:200]), atol=1e-3)


@pytest.mark.parametrize("case", ["regression", "multilabel"])
@pytest.mark.parametrize("model", ["exact", "local", "newton", "stream"])
def test_more_rows_later(case, model):
    make, y = CASES[case]
    fitted = make(C=5, **MODELS.get(model, {"n_components": 200}))
    (fitted.partial_fit if model == "stream" else fitted.fit)(X[:2500], y[:2500])
    for _ in range(3):
        fitted = copy.deepcopy(fitted).partial_fit(X[2500:], y[2500:])
    assert fitted.score(NEW, NEW_LABELS if y is LABELS else NEW_NUMBERS) > 0.9


SETTINGS = {
    "regression": ({}, NUMBERS),
    "nu regression": ({"nu": 0.4}, NUMBERS),
    "nu classes": ({"nu": 0.4}, LABELS[:, 0]),
    "piloted": ({"nu": 0.4, "n_components": 50}, LABELS[:, 0]),
    "multilabel": ({"n_components": 50}, LABELS),
    "one class": ({"task": "one_class", "nu": 0.2}, NUMBERS),
    "l1": ({"kernel": "linear", "penalty": "l1", "loss": "squared_hinge"}, LABELS),
}


@pytest.mark.parametrize("case", SETTINGS)
def test_a_stopped_fit_resumes_exactly(case, tmp_path, device):
    (settings, y), weights = SETTINGS[case], []
    for steps, checkpoint in ((-1, None), (3, None), (-1, tmp_path / "last.ckpt")):
        module = SVMModule(**settings)
        trainer = Trainer(accelerator=device.type, devices=1, **QUIET_TRAINER, max_steps=steps)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "training stopped after 3 steps")
            trainer.fit(module, SVMDataModule((X[:1500], y[:1500])), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        weights.append(module.model.svm.coef)
    torch.testing.assert_close(weights[2], weights[0], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("task", "y", "figure", "bounds"),
    [
        ("auto", NUMBERS, "val_mse", (0, 0.1 * NUMBERS.var())),
        ("auto", LABELS, "val_accuracy", (0.95, 1)),
        ("one_class", None, "val_inliers", (0.45, 0.55)),
    ],
    ids=["regression", "multilabel", "one_class"],
)
def test_a_users_own_loaders(task, y, figure, bounds, device):
    rows = torch.from_numpy(X) if y is None else TensorDataset(*map(torch.from_numpy, (X, y)))
    loader, module = DataLoader(rows, 250), SVMModule(task=task, C=3, n_components=100)
    trainer = Trainer(accelerator=device.type, devices=1, **QUIET_TRAINER)
    trainer.fit(module, loader, loader)
    assert bounds[0] < trainer.validate(module, loader, verbose=False)[0][figure] < bounds[1]
    assert sum(map(len, trainer.predict(module, loader))) == len(X)


def test_a_head_for_each_task(device):
    backbone, x = nn.Linear(3, 8).to(device), torch.from_numpy(X[:1500])

    def outputs(*y, **settings):
        loader = DataLoader(TensorDataset(x, *map(torch.from_numpy, y)) if y else x, 100)
        return (
            torchsvm.fit_head(backbone, loader, **settings)(backbone(x.to(device))).detach().cpu()
        )

    assert r2_score(NUMBERS[:1500], outputs(NUMBERS[:1500], C=30)) > 0.9
    assert f1_score(LABELS[:1500], outputs(LABELS[:1500], C=30) > 0, average="micro") > 0.9
    assert (outputs(task="one_class", nu=0.2) < 0).float().mean() == pytest.approx(0.2, abs=0.02)
