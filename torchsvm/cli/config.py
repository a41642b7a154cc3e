"""The options of ``fit`` and ``tune``, from YAML configs and the command line."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

import torch
import yaml
from jsonargparse import ActionConfigFile, ArgumentParser, Namespace
from jsonargparse.typing import Path_fr
from lightning.pytorch import LightningDataModule, Trainer
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchsvm.cli import COMMANDS, say
from torchsvm.cli.run_folder import RunFolder
from torchsvm.cli.yaml_text import WORD_OPTIONS, as_meant
from torchsvm.data import ReadOptions
from torchsvm.settings import KERNEL_NAMES, Settings
from torchsvm.training.quiet import QUIET_TRAINER

Files = str | list[str] | None
Layer = tuple[str, str]  # what to call a config, and the argument that gives it
SECTIONS = ("model", "data", "network", "trainer")
ACTIONS = ("config", "out", "resume", "overwrite", "search")  # not part of a run's own config
# What a run did before there was an option for it: in releases up to 0.4, and up to 0.5.
OLDER_WAYS = {"task": "--model.task=classification", "text": "--data.text=[]"}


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
        pretrained: A timm, transformers or sentence-transformers model, by hub name or folder.
        backbone: Or any module, by class_path.
        input_shape: The shape that the backbone wants each row in, such as [1, 28, 28].
        frozen: Extract features once and solve for the SVM. If false, train end to end.
        precision: auto extracts a pretrained network's training rows in bfloat16, if that is fast
            here and changes them little.
        warm_start: Start an end-to-end head from the solver's fit. A pretrained network's does.
        augment: Modules, by class_path, that change each image end to end.
        batch_size: Rows in an end-to-end step on files: 128, or 32 with a pretrained network.
        learn_gamma: Learn the kernel's gamma end to end.
        loss: The end-to-end loss. The default is HingeLoss().
        optimizer: Any torch optimiser, by class_path. The default is AdamW.
        lr_scheduler: Any torch scheduler, by class_path.
        interval: Whether the scheduler counts epochs or steps.
    """

    pretrained: str | None = None
    backbone: nn.Module | None = None
    input_shape: list[int] | None = None
    frozen: bool = True
    precision: Literal["auto", "float32"] = "auto"
    warm_start: bool | None = None
    augment: list[nn.Module] | None = None
    batch_size: int | None = None
    learn_gamma: bool = False
    loss: nn.Module | None = None
    optimizer: Callable[[Iterable], Optimizer] | None = None
    lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None
    interval: Literal["epoch", "step"] = "epoch"


def _named_choices() -> dict[str, list[str]]:
    """The words that each option takes."""
    choices = {"model.kernel": list(KERNEL_NAMES)}
    sections = {"model": Settings, "data": DataSettings, "network": NetworkSettings}
    for section, kind in sections.items():
        for name, hint in get_type_hints(kind).items():
            for part in (hint, *get_args(hint)):
                if get_origin(part) is Literal:
                    choices[f"{section}.{name}"] = list(get_args(part))
    return choices


CHOICES = _named_choices()


class ConfigError(Exception):
    """A mistake in the options. jsonargparse would reword a `ValueError`."""


class ConfigParser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Only the cause: the usage text would bury it under a page of options."""
        raise ConfigError(message)

    def parse_path(self, path: Any, *arguments: Any, **options: Any) -> Namespace:
        """Every config file is read through this."""
        text = _as_meant(Path(path).read_bytes())
        with Path_fr(path).relative_path_context():
            return self.parse_string(text, *arguments, **options)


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
    hardware = {"accelerator": "cuda" if torch.cuda.is_available() else "cpu", "devices": 1}
    defaults = QUIET_TRAINER | {"enable_progress_bar": True} | hardware
    parser.set_defaults({f"trainer.{key}": value for key, value in defaults.items()})
    parser.set_defaults({"model.kernel": None, "model.loss": None})  # text has other defaults
    return parser


def parse(parser: ArgumentParser, arguments: Sequence[str]) -> Namespace:
    """The config: options over files, in any order. On --resume, the run's own is under both."""
    try:
        layers, options = _split(arguments)
        given = _parse_layers(parser, layers, options)
        if given.resume and (given.overwrite or given.out is None):
            raise ValueError("--resume needs --out, and excludes --overwrite")
        saved = _saved_layer(RunFolder(given.out)) if given.resume else []
        return _parse_layers(parser, [*saved, *layers], options) if saved else given
    except (ConfigError, yaml.YAMLError) as error:
        say(f"{parser.prog}: error: {error}")
        sys.exit(2)


def refuse_other_model(parser: ArgumentParser, config: Namespace, folder: RunFolder) -> None:
    """A run goes on only as the model that it began as."""
    before = _parse_layers(parser, _saved_layer(folder), [])
    for section in ("model", "network"):
        for key, value in config[section].items():
            if value != before[section].get(key) and key != "max_iter":
                raise ValueError(
                    f"cannot resume with another {section}.{key} than the run in {folder.path} has"
                )


def dump(parser: ArgumentParser, config: Namespace) -> str:
    """The resolved config, which ``torchsvm fit --config`` runs again."""
    config = config.clone()
    for key in ACTIONS:
        config.pop(key, None)
    return parser.dump(config, skip_validation=True)


def _split(arguments: Sequence[str]) -> tuple[list[Layer], list[str]]:
    """The configs, of a whole run and then of one section, and the other options."""
    finder = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    finder.add_argument("--config", "-c", action="append", default=[])
    for section in SECTIONS:
        finder.add_argument(f"--{section}", action="append", default=[])
    try:
        found, rest = finder.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise ConfigError(error) from None
    layers = [(config, f"--config={config}") for config in found.config]
    for section in SECTIONS:
        for value in getattr(found, section):
            is_file = os.path.isfile(value)
            text = _as_meant(Path(value).read_bytes() if is_file else value, section, value)
            layers.append((value, f"--{section}={text}"))
    options: list[str] = []
    for argument in rest:
        flag, equals, value = argument.partition("=")
        if equals and flag.startswith("--"):
            argument = f"{flag}={_option_as_meant(flag, value)}"
        elif options:
            argument = _option_as_meant(options[-1], argument)
        options.append(argument)
    return layers, options


def _parse_layers(parser: ArgumentParser, layers: list[Layer], options: list[str]) -> Namespace:
    arguments = [argument for _, argument in layers]
    try:
        return parser.parse_args([*arguments, *options])
    except ConfigError as error:
        # Some mistakes show only once all is merged. The first file that brings it is the cause.
        for count, (name, _) in enumerate(layers, 1):
            try:
                parser.parse_args(arguments[:count])
            except ConfigError as earlier:
                if str(earlier) == str(error):
                    raise ConfigError(f"{name}: {error}") from None
        raise


def _saved_layer(folder: RunFolder) -> list[Layer]:
    config = folder.saved_config()
    source = folder.unfinished if folder.unfinished.exists() else folder.config
    if config is None:
        return []
    layers = [(str(source), f"--config={config}")]
    lacking = (key for key in OLDER_WAYS if not re.search(rf"^\s+{key}:", config, re.MULTILINE))
    return [(str(source), OLDER_WAYS[key]) for key in lacking] + layers


def _as_meant(text: str | bytes, option: str = "", name: str = "") -> str:
    try:
        return as_meant(text, CHOICES, option)
    except yaml.YAMLError as error:
        cause = re.sub(r'in "<\w+ string>", ', "", str(error))
        raise ConfigError(f"{name}: {cause}" if name else cause) from None


def _option_as_meant(flag: str, value: str) -> str:
    option = flag.removeprefix("--")
    if option in WORD_OPTIONS and value.startswith(("[", "{")):
        with suppress(yaml.MarkedYAMLError):  # a column may be named "[kg] weight"
            return as_meant(value, CHOICES, option)
    return value.lower() if value.lower() in CHOICES.get(option, ()) else value
