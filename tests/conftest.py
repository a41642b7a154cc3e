import gc
import os

import numpy as np
import pytest
import torch
from hypothesis import settings

if "PYTEST_XDIST_WORKER" in os.environ:  # threads that share a core stall each other
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # walking the imported modules again and again took a tenth of the tests' time
    gc.set_threshold(700, 10, 100)


def pytest_unconfigure():
    gc.unfreeze()  # or Triton lists its objects as leaks


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
    np.random.seed(0)  # scikit-learn's solvers draw from it


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHSVM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a line in an empty folder. It gives stdout, or stderr for one that is to fail."""
    from torchsvm.cli import main

    monkeypatch.chdir(tmp_path)

    def run(line, fails=False):
        capsys.readouterr()
        if not fails:
            main(line.split())
            return capsys.readouterr().out
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        assert stop.value.code
        return capsys.readouterr().err

    return run
