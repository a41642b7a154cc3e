"""The modules do what Lightning's users expect of one."""

import csv
import json
import os
import signal
from functools import partial

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from problems import overlapping, rings
from safetensors.torch import load, save
from sklearn.datasets import make_blobs
from sklearn.exceptions import ConvergenceWarning
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchsvm
from torchsvm import NetworkModule, SVMDataModule, SVMHead, SVMModule
from torchsvm.cli import main
from torchsvm.solvers import plan
from torchsvm.solvers.exact import solver as exact
from torchsvm.training.quiet import QUIET_TRAINER

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
SOLVERS = pytest.mark.parametrize("settings", [{}, {"n_components": 30}], ids=["exact", "sgd"])


def trainer(**options):
    return Trainer(accelerator="cpu", **QUIET_TRAINER | options)


def data(rows=1500, classes=3):
    x, y = overlapping(rows + 500, classes)
    return SVMDataModule((x[:rows].astype(np.float32), y[:rows]), (x[rows:], y[rows:]))


def loader(seed=0):
    return DataLoader(TensorDataset(*map(torch.tensor, rings(256, seed=seed))), 64)


def curves(logger):
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    with open(f"{logger.log_dir}/hparams.yaml") as file:
        hparams = yaml.safe_load(file)
    return {key: [float(row[key]) for row in rows if row[key]] for key in rows[0]}, hparams


@pytest.fixture
def ten_classes(monkeypatch):
    """Each pair is a stack of its own, as on wide rows."""
    monkeypatch.setitem(exact.STACK_VALUES, "cpu", 1)
    x, y = make_blobs(3000, 8, centers=10, cluster_std=5, random_state=0)
    return SVMDataModule((x[:2000], y[:2000]), (x[2000:], y[2000:]))


class Checks(Callback):
    def __init__(self):
        self.accuracies = {}

    def on_validation_end(self, trainer, module):
        self.accuracies[trainer.global_step] = float(trainer.callback_metrics["val_accuracy"])


@pytest.mark.parametrize(
    ("settings", "curve"), [({}, "violation"), ({"n_components": 30}, "train_loss")]
)
def test_a_logger_gets_curves_and_hyperparameters(settings, curve, tmp_path):
    run = trainer(logger=CSVLogger(tmp_path), log_every_n_steps=1)
    run.fit(SVMModule(C=7, class_weight={1: 2}, **settings), data())
    figures, hparams = curves(run.logger)
    assert len(figures[curve]) == run.global_step
    assert figures[curve][-1] < figures[curve][0]
    assert figures["val_accuracy"][-1] > 0.7
    assert 0 < figures["val_loss"][-1] < 1.5
    assert (hparams["C"], hparams["class_weight"]) == (7, {1: 2})


def test_a_network_logs_both_losses(tmp_path):
    module = NetworkModule(
        nn.Linear(2, 8), SVMHead(8, 3), optimizer=partial(torch.optim.SGD, lr=0.1)
    )
    run = trainer(logger=CSVLogger(tmp_path), log_every_n_steps=1, max_epochs=3)
    run.fit(module, loader(), loader(1))
    figures, hparams = curves(run.logger)
    assert len(figures["train_loss"]) >= 12
    assert len(figures["val_loss"]) == 3
    assert hparams["optimizer_call"] == "SGD(lr=0.1)"
    assert run.test(module, loader(1), verbose=False)[0]["test_loss"] == pytest.approx(
        figures["val_loss"][-1]
    )


@pytest.mark.parametrize(
    "settings", [{}, {"n_components": 30}, {"kernel": torchsvm.PolynomialKernel(0.1, 2)}], ids=str
)
def test_a_checkpoint_has_the_runs_settings_and_resumes_with_them(settings, tmp_path):
    whole, path = SVMModule(C=7, **settings), tmp_path / "a.ckpt"
    trainer().fit(whole, data())
    run = trainer(max_steps=3)
    run.fit(SVMModule(C=7, **settings), data())
    run.save_checkpoint(path)
    loaded = SVMModule.load_from_checkpoint(path, weights_only=True)
    assert loaded.hparams.C == loaded.settings.C == 7
    for module in (loaded, SVMModule()):
        trainer().fit(module, data(), ckpt_path=path)
        assert torch.equal(module.model.svm.coef, whole.model.svm.coef)
    for other in ({"C": 1}, {"class_weight": {0: 2}}):
        with pytest.raises(ValueError, match=f"checkpoint has .*{next(iter(other))}"):
            trainer().fit(SVMModule(**other), data(), ckpt_path=path)


def test_a_released_checkpoint_has_its_settings():
    path = os.path.dirname(__file__) + "/stored/release-0.2.0/stopped/ova/checkpoint.ckpt"
    module = SVMModule.load_from_checkpoint(path)
    assert (module.settings.strategy, module.hparams.batch_size) == ("ova", 32)
    assert module(torch.zeros(2, 4)).shape == (2, 3)


class OwnBackbone(nn.Linear):
    pass


@pytest.mark.parametrize("kind", [nn.Linear, OwnBackbone])
def test_a_networks_checkpoint_builds_it_again(kind, tmp_path):
    head = SVMHead(8, 3, features=torchsvm.NystromFeatures(8, 16), strategy="ova")
    parts = torchsvm.HingeLoss(strategy="ova", margin=2), partial(torch.optim.SGD, lr=0.05)
    module = NetworkModule(nn.Sequential(kind(2, 8), nn.BatchNorm1d(8)), head, *parts)
    run, path, x = trainer(max_epochs=2), tmp_path / "a.ckpt", torch.randn(9, 2)
    run.fit(module, loader())
    run.save_checkpoint(path)
    options = [{}]
    if kind is OwnBackbone:
        with pytest.raises(ValueError, match="pass backbone=, or weights_only=False"):
            NetworkModule.load_from_checkpoint(path)
        options = [
            {"weights_only": False},
            {"backbone": nn.Sequential(kind(2, 8), nn.BatchNorm1d(8))},
        ]
    for given in options:
        loaded = NetworkModule.load_from_checkpoint(path, **given)
        torch.testing.assert_close(loaded.eval()(x), module.eval()(x))
        assert (loaded.loss.margin, loaded.configure_optimizers().defaults["lr"]) == (2, 0.05)
        trainer(max_epochs=3).fit(loaded.train(), loader(), ckpt_path=path)


@SOLVERS
def test_the_state_dict_is_the_model(settings, tmp_path):
    module, x = SVMModule(C=7, **settings), torch.randn(20, 6)
    trainer().fit(module, data())
    holder = nn.Sequential(SVMModule())
    holder.load_state_dict(load(save(nn.Sequential(module).state_dict())))
    torch.testing.assert_close(holder(x), module(x))
    holder[0].save(tmp_path)
    shares = torchsvm.load(tmp_path).predict_proba(x)
    np.testing.assert_allclose(shares, module.model.probabilities(x), atol=1e-6)


def test_the_model_is_usable_at_every_check(ten_classes):
    checks, watched, plain = Checks(), SVMModule(), SVMModule()
    trainer(callbacks=[checks], val_check_interval=10).fit(watched, ten_classes)
    *early, final = checks.accuracies.values()
    assert len(early) > 5
    assert min(early) > final - 0.05
    trainer(limit_val_batches=0).fit(plain, ten_classes)
    assert torch.equal(watched.model.svm.coef, plain.model.svm.coef)


def test_early_stopping_gives_a_good_model_and_no_warning(ten_classes, recwarn):
    whole, stopped = (
        trainer(),
        trainer(callbacks=[EarlyStopping("val_accuracy", mode="max")], val_check_interval=3),
    )
    for run in (whole, stopped):
        run.fit(SVMModule(), ten_classes)
    assert stopped.global_step < whole.global_step
    assert stopped.callback_metrics["val_accuracy"] > whole.callback_metrics["val_accuracy"] - 0.04
    assert not [warning for warning in recwarn if warning.category is ConvergenceWarning]


@pytest.mark.parametrize("how", ["max_time", "Ctrl-C"])
def test_a_run_cut_short_has_labels_and_probabilities(how, ten_classes):
    class Interrupt(Callback):
        def on_train_batch_end(self, trainer, *_):
            raise KeyboardInterrupt

    module, (x, y) = SVMModule(), ten_classes.sources["val"]
    if how == "max_time":
        trainer(max_time={"microseconds": 1}).fit(module, ten_classes)
    else:
        handler = signal.getsignal(signal.SIGINT)
        with pytest.raises(SystemExit):
            trainer(callbacks=[Interrupt()]).fit(module, ten_classes)
        signal.signal(signal.SIGINT, handler)  # Lightning leaves it ignored
    assert module.solver.steps <= 1
    accuracy = np.mean(module.model.predict(x).numpy() == y)
    assert accuracy > 0.8
    assert float(module.model.probabilities(x).amax(1).mean()) == pytest.approx(accuracy, abs=0.08)


@SOLVERS
def test_epochs_mean_what_they_do_in_lightning(settings):
    whole, module, checks = SVMModule(**settings), SVMModule(**settings), Checks()
    trainer().fit(whole, data())
    steps, epoch = whole.solver.steps, whole.solver.epoch_steps
    assert steps / 30 < epoch < 5 * steps  # so Lightning's bar tells about the time that is left
    run = trainer(
        min_epochs=1, val_check_interval=0.25, callbacks=[checks], enable_progress_bar=True
    )
    run.fit(module, data())
    assert run.num_training_batches == epoch
    assert run.global_step == max(steps, epoch)
    assert list(checks.accuracies)[:2] == [epoch // 4, 2 * (epoch // 4)]
    assert torch.equal(module.model.svm.coef, whole.model.svm.coef)


@SOLVERS
def test_a_trainer_that_is_called_again_goes_on(settings):
    whole, module, run = SVMModule(**settings), SVMModule(**settings), trainer(max_steps=3)
    trainer().fit(whole, data())
    run.fit(module, rows := data())
    run.fit_loop.epoch_loop.max_steps = -1
    run.fit(module, rows)
    assert run.global_step == whole.solver.steps
    assert torch.equal(module.model.svm.coef, whole.model.svm.coef)


def test_model_checkpoint_keeps_probabilities_as_asked(tmp_path):
    module, keeper = SVMModule(probability=True), ModelCheckpoint(tmp_path)
    trainer(enable_checkpointing=True, callbacks=[keeper]).fit(module, data(300))
    loaded, x = SVMModule.load_from_checkpoint(keeper.best_model_path), torch.randn(9, 6)
    torch.testing.assert_close(loaded.model.probabilities(x), module.model.probabilities(x))


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = overlapping(2000, 3)
    np.savez("train.npz", x=x[:1500], y=y[:1500])
    np.savez("val.npz", x=x[1500:], y=y[1500:])


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    "sections",
    [
        {"model": {"batch_size": 32}},
        {"model": {"n_components": 30, "batch_size": 256, "probability": True}},
        {"network": {"backbone": {"class_path": "torch.nn.Tanh"}, "frozen": False}},
    ],
    ids=["exact", "sgd", "end to end"],
)
def test_a_config_keeps_the_checkpoint_that_its_monitor_chose(sections):
    """The worst accuracy is asked for, so that the choice is never the last model."""
    keeper = {
        "class_path": "ModelCheckpoint",
        "init_args": {"monitor": "val_accuracy", "mode": "min"},
    }
    config = sections | {"trainer": {"callbacks": [keeper], "val_check_interval": 2}}
    with open("config.yaml", "w") as file:
        yaml.safe_dump(config, file)
    main(
        [
            "fit",
            "--config",
            "config.yaml",
            "--data.train",
            "train.npz",
            "--data.val",
            "val.npz",
            "--out",
            "run",
        ]
    )
    with open("run/metrics.json") as file:
        metrics = json.load(file)
    seen = [record["val_accuracy"] for record in metrics["history"] if "val_accuracy" in record]
    assert metrics["kept_step"] < metrics["steps"]
    assert metrics["val_accuracy"] == pytest.approx(min(seen), abs=0.003)
    assert metrics["val_accuracy"] < seen[-1]


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize("begins_exact", [False, True])
def test_a_run_resumes_with_its_own_plan_when_the_defaults_change(begins_exact, monkeypatch):
    def defaults(is_exact, components):
        monkeypatch.setattr(plan, "MAX_EXACT_ROWS", 10**6 if is_exact else 1000)
        monkeypatch.setattr(plan, "MAX_COMPONENTS", components)

    defaults(begins_exact, 40)
    command = "fit --data.train train.npz --data.val val.npz --out"
    main(f"{command} whole".split())
    main(f"{command} cut --trainer.max_steps 3".split())
    defaults(not begins_exact, 20)
    main(["fit", "--out", "cut", "--resume", "--trainer.max_steps", "-1"])
    assert torch.equal(torchsvm.load("cut").module_.coef, torchsvm.load("whole").module_.coef)


@pytest.mark.parametrize("from_checkpoint", [False, True])
def test_new_rows_are_encoded_as_the_models_own(from_checkpoint, tmp_path):
    x, y = rings(900)
    tables = {"train": slice(600), "new": np.flatnonzero(y > 0)[-150:]}  # other classes and scales
    for name, rows in tables.items():
        np.savez(tmp_path / f"{name}.npz", x=x[rows] * [1, 100], y=y[rows])
    module, run, path = SVMModule(C=10), trainer(), tmp_path / "a.ckpt"
    run.fit(module, SVMDataModule(tmp_path / "train.npz"))
    run.save_checkpoint(path)
    file, arrays = tmp_path / "new.npz", (x[tables["new"]] * [1, 100], y[tables["new"]])
    for rows in (
        SVMDataModule(test=file),
        SVMDataModule(file, test=file),
        SVMDataModule(test=arrays),
    ):
        given = (SVMModule(), rows, path) if from_checkpoint else (module, rows)
        assert trainer().test(*given, verbose=False)[0]["test_accuracy"] > 0.97


def test_several_loaders_and_unlabelled_ones():
    network = NetworkModule(nn.Linear(2, 8), SVMHead(8, 3))
    x = loader().dataset.tensors[0]
    for module in (SVMModule(n_components=30), network):
        trainer(max_epochs=3).fit(module, loader())
        first, second = trainer().test(module, [loader(), loader(1)], verbose=False)
        assert first["test_loss/dataloader_idx_0"] != second["test_loss/dataloader_idx_1"]
        for rows in (loader(), DataLoader(TensorDataset(x), 64), DataLoader(x, 64)):
            assert sum(map(len, trainer().predict(module, rows))) == len(x)


def test_a_training_figure_can_be_monitored_without_a_logger():
    run = trainer(callbacks=[EarlyStopping("train_loss", min_delta=1, patience=1)])
    run.fit(SVMModule(n_components=30, tol=1e-6), SVMDataModule(rings()))
    assert run.current_epoch == 2


def test_other_rows_are_never_taken_for_the_same(tmp_path):
    (x, y), module, run = rings(), SVMModule(), trainer(max_steps=2)
    run.fit(module, SVMDataModule((x, y)))
    run.save_checkpoint(tmp_path / "a.ckpt")
    with pytest.raises(ValueError, match="another order"):
        trainer().fit(SVMModule(), SVMDataModule((x[::-1], y[::-1])), ckpt_path=tmp_path / "a.ckpt")
    run.fit_loop.epoch_loop.max_steps, module.hparams.C = -1, 10
    run.fit(module, SVMDataModule((x, 2 - y)))
    assert np.mean(module.model.predict(x).numpy() == 2 - y) > 0.97
    assert module.model.about["settings"]["C"] == 10


@pytest.mark.usefixtures("files")
def test_the_commands_figure_is_of_the_model_that_it_stopped(capsys):
    options = "--model.n_components 64 --model.C 30 --trainer.max_steps 1"
    main(f"fit --data.train train.npz --out run {options}".split())
    rows = np.load("val.npz")
    with open("run/metrics.json") as file:
        reported = json.load(file)["holdout_accuracy"]
    assert reported == pytest.approx(torchsvm.load("run").score(rows["x"], rows["y"]), abs=0.05)


@pytest.mark.usefixtures("files")
def test_a_monitor_gets_rows_to_watch(capsys):
    keeper = '{"class_path":"ModelCheckpoint","init_args":{"monitor":"val_loss"}}'
    command = ["fit", "--data.train", "train.npz", "--trainer.callbacks", keeper]
    main(command)
    assert "Keeping the model" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main([*command, "--data.holdout", "0"])
    assert "needs data.val or data.holdout" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [{}, {"n_components": 16}, {"n_components": 16, "batch_size": 64}, {"features": "local"}],
    ids=str,
)
def test_a_trainer_takes_the_same_steps_as_an_estimator(options):
    x, y = overlapping(1500)
    module, svc = SVMModule(**options), torchsvm.SVC(**options).fit(x, y)
    Trainer(accelerator="cpu", **QUIET_TRAINER).fit(module, SVMDataModule((x, y)))
    assert module.model.about["steps"] == svc.model_.about["steps"]
    np.testing.assert_array_equal(module.model.probabilities(x), svc.model_.probabilities(x))
