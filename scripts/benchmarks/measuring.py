"""The tools under test, timers and a memory gauge."""

import os
import platform
import threading
import time
import warnings
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
import psutil

ROOT = Path(__file__).parents[2]
PEER_CACHE_MB = 4000  # twenty times the default, so that the peers are timed at their best


def estimator(tool, options, seed=0):
    if tool == "torchsvm":
        from torchsvm import SVC

        return SVC(**options, random_state=seed)
    if tool == "intelex":
        from sklearnex.svm import SVC
    else:
        from sklearn.svm import SVC
    return SVC(**options, cache_size=PEER_CACHE_MB)


class PeakMemory:
    """The most that a process's own memory grew, in MB. Mapped files do not count."""

    def __init__(self, pid=None):
        self.process = psutil.Process(pid)
        self.start = self.peak = 0 if pid else self._private()
        self.stop = threading.Event()
        self.thread = threading.Thread(target=self._watch)

    def __enter__(self):
        self.thread.start()
        return self

    def __exit__(self, *_):
        self.stop.set()
        self.thread.join()
        self.megabytes = (self.peak - self.start) / 2**20

    def _private(self):
        memory = self.process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    def _watch(self):
        while not self.stop.wait(0.05):
            try:
                self.peak = max(self.peak, self._private())
            except psutil.NoSuchProcess:
                return


def timed(call, *arguments):
    start = time.perf_counter()
    result = call(*arguments)
    return result, time.perf_counter() - start


def measure(model, x, y, x_test, y_test, calls=30):
    """Fit time is all of `fit`, from arrays in memory."""
    with warnings.catch_warnings(record=True) as caught, PeakMemory() as memory:
        warnings.simplefilter("always")
        _, fit = timed(model.fit, x, y)
    predicted, predict = timed(model.predict, x_test)
    one_row = np.median([timed(model.predict, x_test[:1])[1] for _ in range(calls)])
    return {
        "accuracy": 100 * float(np.mean(predicted == y_test)),
        "fit": fit,
        "predict": predict,
        "one_row": float(one_row),
        "memory": memory.megabytes,
        "warned": any(w.category.__name__ == "ConvergenceWarning" for w in caught),
    }


@cache
def warm_up(tool):
    """Every tool finishes its imports on a toy problem before it is timed."""
    x = np.random.default_rng(0).normal(size=(60, 4)).astype(np.float32)
    estimator(tool, {}).fit(x, np.arange(60) % 3).predict(x)


def mean_of(runs):
    return {key: float(np.mean([run[key] for run in runs])) for key in runs[0]}


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))


def machine():
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "scikit-learn"))
    return f"{os.cpu_count()} {platform.machine()} cores; {packages}"
