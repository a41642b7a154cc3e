"""A tiny fit's probabilities take longer than its model, so they wait until they are asked for."""

import copy
from functools import cached_property

from torchsvm.data import Dataset
from torchsvm.nn.calibration import Calibration
from torchsvm.settings import Settings
from torchsvm.solvers import State
from torchsvm.tasks import Task
from torchsvm.training.fitting import fit
from torchsvm.training.incremental import memory_of

MOST_ROWS, MOST_BYTES = 400, 1 << 20  # fitting these again takes a few milliseconds


def may_defer(settings: Settings, data: Dataset, task: Task) -> bool:
    is_tiny = len(data) <= MOST_ROWS and data.nbytes <= MOST_BYTES
    is_exact = settings.features in ("auto", "exact") and not settings.n_components
    is_named = isinstance(settings.kernel, str)
    return is_tiny and is_exact and is_named and task.is_calibrated and not settings.probability


class Deferred:
    """It keeps a copy of the rows, and repeats the fit in full on the CPU."""

    def __init__(self, settings: Settings, data: Dataset, task: Task) -> None:
        self.settings, self.data, self.task = copy.deepcopy(settings), copy.deepcopy(data), task

    @property
    def calibration(self) -> Calibration | None:
        return self._results[0]

    @property
    def memory(self) -> State:
        return self._results[1]

    @cached_property
    def _results(self) -> tuple[Calibration | None, State]:
        fitting = fit(self.settings, self.data, self.task, is_trial=True, calibrates=True)
        return fitting.model.calibration, memory_of(fitting)
