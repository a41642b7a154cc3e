"""The processes of a run: who starts them, and what is said when one dies."""

import logging
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher

from torchsvm.cli import say
from torchsvm.solvers import Ranks
from torchsvm.training.ranks import ranks_of

FIRST_SPECIAL_STEP = 0xFFFFFFF0  # from here on, SLURM numbers batch scripts and salloc's shell
DEATH_SECONDS = 2  # a rank's connections close a moment before its exit code shows


class Srun(SLURMEnvironment):
    """The tasks of one srun step, however the job asked for them."""

    def __init__(self) -> None:
        # Lightning's own refuses --ntasks, and requeues with checkpoints that --resume lacks.
        self.auto_requeue, self.requeue_signal = False, signal.SIGUSR1

    @staticmethod
    def detect() -> bool:
        step = int(os.environ.get("SLURM_STEP_ID", FIRST_SPECIAL_STEP))
        is_step = 0 <= step < FIRST_SPECIAL_STEP and SLURMEnvironment.detect()
        return is_step and Srun().world_size() > 1

    @property
    def main_address(self) -> str:
        nodes = os.environ.get("SLURM_STEP_NODELIST")  # a step may leave out the job's first node
        if nodes and "MASTER_ADDR" not in os.environ:
            return self.resolve_root_node_address(nodes)
        return super().main_address

    def world_size(self) -> int:
        return int(os.environ.get("SLURM_STEP_NUM_TASKS") or super().world_size())

    def layout(self) -> tuple[int, int]:
        """Tasks on each node, and nodes."""
        nodes = int(os.environ.get("SLURM_STEP_NUM_NODES") or os.environ.get("SLURM_NNODES", "1"))
        tasks, rest = divmod(self.world_size(), nodes)
        if rest or self.local_rank() >= tasks:
            raise ValueError("every node must run as many tasks: give srun --ntasks-per-node")
        return tasks, nodes


def fit_to_launcher(options: dict[str, Any]) -> list[Any]:
    """Set the Trainer's counts to the processes that were started, and give the plugins needed."""
    plugins = []
    if TorchElasticEnvironment.detect():
        devices, nodes = (int(os.environ.get(f"{x}_WORLD_SIZE", 1)) for x in ("LOCAL", "GROUP"))
    elif Srun.detect():
        plugins.append(Srun())
        devices, nodes = plugins[0].layout()
    else:
        return []
    options["num_nodes"] = nodes
    if not isinstance(options["devices"], list):
        options["devices"] = devices
    return plugins


@contextmanager
def ranks_started(trainer: Trainer) -> Iterator[None]:
    """Start now the ranks that `Trainer.fit` would, so that they share the work before it."""
    if isinstance(launcher := trainer.strategy.launcher, _SubprocessScriptLauncher):
        with without_slurm_detection():
            launcher.launch(lambda: None, trainer=trainer)
    try:
        yield
    except BaseException:
        for child in _children(trainer):
            child.kill()
        raise


@contextmanager
def ranks_joined(trainer: Trainer, advice: str) -> Iterator[Ranks]:
    """`ranks_started`, for work in which they talk to each other."""
    with ranks_started(trainer), naming_dead_ranks(trainer, advice):
        if trainer.world_size > 1:
            trainer.strategy.setup_environment()
        yield ranks_of(trainer)


@contextmanager
def without_slurm_detection() -> Iterator[None]:
    """Lightning takes any SLURM job for srun, and then resumes from any ``hpc_ckpt`` file.

    This job name is its documented way to turn that off.
    """
    name = os.environ.get("SLURM_JOB_NAME")
    os.environ["SLURM_JOB_NAME"] = "interactive"
    try:
        yield
    finally:
        del os.environ["SLURM_JOB_NAME"]
        os.environ.update({} if name is None else {"SLURM_JOB_NAME": name})


@contextmanager
def naming_dead_ranks(trainer: Trainer, advice: str) -> Iterator[None]:
    """The death of a rank ends in one message, not in every other rank's traceback."""

    def say_before_kill(_: logging.LogRecord) -> bool:
        if death := _death(trainer):
            say(f"torchsvm: error: {death}. {advice}")
        return False

    # Lightning watches the ranks that it started. If it is first to see one die, it logs a
    # line and kills this process.
    watcher = logging.getLogger("lightning.fabric.strategies.launchers.subprocess_script")
    level, parent = watcher.level, os.getppid()
    watcher.setLevel(logging.INFO)
    watcher.addFilter(say_before_kill)
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, torch.distributed.DistError) or "gloo" in str(error)):
            raise
        raise ChildProcessError(f"{_cause(trainer, parent, error)}. {advice}") from None
    finally:
        watcher.removeFilter(say_before_kill)
        watcher.setLevel(level)


def _cause(trainer: Trainer, parent: int, error: RuntimeError) -> str:
    """The parent is rank 0 if Lightning started the ranks. Other launchers name the dead."""
    deadline = time.monotonic() + DEATH_SECONDS
    while time.monotonic() < deadline:
        if death := _death(trainer):
            for child in _children(trainer):
                child.kill()
            return death
        if os.getppid() != parent:
            if trainer.local_rank > 1:  # rank 1 says it
                raise SystemExit(1)
            return "rank 0 died"
        time.sleep(0.01)
    return f"rank {trainer.global_rank} cannot reach another rank: {str(error).splitlines()[0]}"


def _death(trainer: Trainer) -> str | None:
    for rank, child in enumerate(_children(trainer), trainer.global_rank + 1):
        if code := child.poll():
            how = f"was killed by signal {-code}" if code < 0 else f"ended with exit code {code}"
            return f"rank {rank} {how}"
    return None


def _children(trainer: Trainer) -> list[Any]:
    return getattr(trainer.strategy.launcher, "procs", [])
