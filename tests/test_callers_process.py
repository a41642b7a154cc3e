"""A library call leaves the caller's process as it found it, and reads nothing around it."""

import gc
import logging
import os
import pickle
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import rank_zero_only
from problems import overlapping, rings

import torchsvm
from torchsvm import SVC
from torchsvm.solvers import Solver
from torchsvm.training.quiet import LOGGERS


def state():
    levels = [logging.getLogger(name).level for name in LOGGERS]
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return levels, modes, list(warnings.filters), dict(os.environ), rank_zero_only.rank


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_gradients_stay_off(context):
    x, y = rings(100)
    with context():
        before = state()
        SVC().fit(x, y).partial_fit(x, y)
        SVC().partial_fit(x, y, classes=[0, 1, 2])
        torchsvm.tune(x, y, C=1, gamma=1, cv=2)
        assert state() == before


def test_fits_in_threads_change_nothing(capfd):
    x, y = rings(200)
    expected, before = SVC().fit(x, y).decision_function(x), state()
    with ThreadPoolExecutor(4) as pool:
        fitted = list(pool.map(lambda _: SVC().fit(x, y), range(8)))
    assert state() == before
    assert capfd.readouterr() == ("", "")
    for svc in fitted:
        np.testing.assert_allclose(svc.decision_function(x), expected, atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"n_components": 30}], ids=str)
def test_what_inference_mode_made_works_outside_it(options, tmp_path):
    x, y = rings(300)
    with torch.inference_mode():
        fitted = SVC(**options).fit(x, y)
        fitted.save(tmp_path)
        loaded, copied = torchsvm.load(tmp_path), pickle.loads(pickle.dumps(fitted))
        inside = loaded.predict_proba(x)
    for svc in (fitted, loaded, copied):
        np.testing.assert_allclose(svc.predict_proba(x), inside, atol=1e-5)
    for svc in (fitted, copied):
        assert svc.partial_fit(x, y).score(x, y) > 0.9
    loaded.module_.column_scores(torch.tensor(x)).sum().backward()
    assert loaded.module_.coef.grad.any()


def test_a_fit_inside_a_slurm_job_and_another_programs_rank(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("another job's")
    job = {"SLURM_NTASKS": "4", "SLURM_JOB_NAME": "job", "SLURM_PROCID": "1", "WORLD_SIZE": "4"}
    for name, value in (job | {"RANK": "1", "LOCAL_RANK": "1"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(rank_zero_only, "rank", 1)
    before = state()
    assert SVC().fit(*rings(100)).score(*rings(100)) > 0.9
    assert state() == before


def test_an_estimator_imports_no_lightning():
    code = "import sys, torchsvm; torchsvm.tune([[0], [1]] * 9, [0, 1] * 9); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "torchsvm.training.fitting" in modules
    assert not {"lightning", "torchmetrics"} & set(modules)


def test_no_signal_handler_is_set(monkeypatch):
    """Setting even the same one again drops what a C library, or faulthandler, has installed."""
    calls = []
    monkeypatch.setattr(signal, "signal", lambda *arguments: calls.append(arguments))
    SVC().fit(*rings(50))
    assert not calls


def test_a_loaded_linear_model_says_where_its_support_vectors_are(tmp_path):
    svc = SVC(kernel="linear").fit(*rings(50))
    svc.save(tmp_path)
    np.testing.assert_array_equal(torchsvm.load(tmp_path).support_, svc.support_)
    with pytest.raises(AttributeError, match="training rows at support_"):
        _ = torchsvm.load(tmp_path).support_vectors_


@pytest.mark.parametrize(
    "options", [{}, {"n_components": 8}, {"n_components": 8, "batch_size": 32}]
)
def test_a_finished_fit_holds_no_memory_until_garbage_is_collected(options):
    def solvers():
        return sum(issubclass(type(thing), Solver) for thing in gc.get_objects())

    x, y = overlapping(200)
    torchsvm.SVC(**options).fit(x, y)
    gc.collect()
    gc.disable()
    try:
        before = solvers()
        torchsvm.tune(x, y, C=[1, 2], gamma=[1], cv=2, **options)
        assert solvers() == before
    finally:
        gc.enable()
