"""The options of ``fit`` and ``tune``, from YAML configs and the command line."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import torch
from jsonargparse import ActionConfigFile, ArgumentParser, Namespace
from lightning.pytorch import LightningDataModule, Trainer
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchsvm.cli import COMMANDS, say
from torchsvm.cli.run_folder import RunFolder
from torchsvm.data import ReadOptions
from torchsvm.settings import Settings
from torchsvm.training.quiet import QUIET_TRAINER

Files = str | list[str] | None
ACTIONS = ("config", "out", "resume", "overwrite", "search")  # not part of a run's own config


@dataclass(frozen=True)
class DataSettings(ReadOptions):
    """Where the rows are, and how to read them.

    Args:
        train: Training files: a file, folder or glob, or a list of them.
        val: Validation files.
        test: Test files.
        holdout: The share of training rows that scores the model. auto holds rows out only if
            there is no val or test.
        scale: Whether to standardise columns. auto does so if their scales differ.
        cache_dir: Where parsed files are kept.
    """

    train: Files = None
    val: Files = None
    test: Files = None
    holdout: float | Literal["auto"] = "auto"
    scale: bool | Literal["auto"] = "auto"
    cache_dir: str | None = None


@dataclass
class NetworkSettings:
    """A backbone under the SVM.

    Args:
        backbone: Any module, by class_path.
        input_shape: The shape that the backbone wants each row in, such as [1, 28, 28].
        frozen: Extract features once and solve for the SVM. If false, train end to end.
        batch_size: Rows in an end-to-end step on files.
        learn_gamma: Learn the kernel's gamma end to end.
        loss: The end-to-end loss. The default is HingeLoss().
        optimizer: Any torch optimiser, by class_path. The default is AdamW.
        lr_scheduler: Any torch scheduler, by class_path.
        interval: Whether the scheduler counts epochs or steps.
    """

    backbone: nn.Module | None = None
    input_shape: list[int] | None = None
    frozen: bool = True
    batch_size: int = 128
    learn_gamma: bool = False
    loss: nn.Module | None = None
    optimizer: Callable[[Iterable], Optimizer] | None = None
    lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None
    interval: Literal["epoch", "step"] = "epoch"


class ConfigParser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Only the cause: the usage text would bury it under a page of options."""
        say(f"{self.prog}: error: {message}")
        sys.exit(2)


def make_parser(command: str) -> ArgumentParser:
    parser = ConfigParser(prog=f"torchsvm {command}", description=COMMANDS[command])
    parser.add_argument("--config", "-c", action=ActionConfigFile, help="a YAML config")
    parser.add_argument("--out", type=str | None, help="the run folder; by default runs/run-N")
    parser.add_argument("--resume", action="store_true", help="go on with the run in --out")
    parser.add_argument("--overwrite", action="store_true", help="replace the run in --out")
    parser.add_argument("--plots", action="store_true", help="draw pictures into the run folder")
    parser.add_argument(
        "--checkpoint_seconds", type=float, default=60.0, help="the time between checkpoints"
    )
    parser.add_class_arguments(Settings, "model", instantiate=False)
    parser.add_class_arguments(DataSettings, "data", instantiate=False)
    parser.add_class_arguments(NetworkSettings, "network", instantiate=False)
    parser.add_argument(
        "--datamodule", type=LightningDataModule | None, help="your own data, in place of --data"
    )
    parser.add_class_arguments(Trainer, "trainer", instantiate=False)
    defaults = QUIET_TRAINER | {"enable_progress_bar": True} | _hardware()
    parser.set_defaults({f"trainer.{key}": value for key, value in defaults.items()})
    return parser


def parse(parser: ArgumentParser, arguments: Sequence[str]) -> Namespace:
    """The config. On --resume, the run's own config stands under what is given."""
    given = parser.parse_args(list(arguments))
    if given.resume and (given.overwrite or given.out is None):
        raise ValueError("--resume needs --out, and excludes --overwrite")
    if not (given.resume and (saved := RunFolder(given.out).config).exists()):
        return given
    before = parser.parse_args(["--config", str(saved)])
    config = parser.parse_args(["--config", str(saved), *arguments])
    for section in ("model", "network"):
        for key, value in config[section].items():
            if value != before[section].get(key) and key != "max_iter":
                raise ValueError(f"cannot resume with another {section}.{key} than {saved} has")
    return config


def dump(parser: ArgumentParser, config: Namespace) -> str:
    """The resolved config, which ``torchsvm fit --config`` runs again."""
    config = config.clone()
    for key in ACTIONS:
        config.pop(key, None)
    return parser.dump(config, skip_validation=True)


def _hardware() -> dict[str, Any]:
    """One device, or as many as torchrun has started processes for."""
    local = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    nodes = int(os.environ.get("GROUP_WORLD_SIZE", 1))
    accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    return {"accelerator": accelerator, "devices": local, "num_nodes": nodes}
