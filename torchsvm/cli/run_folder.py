"""What a run leaves on disk, and how it is opened again."""

import json
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from torchsvm.classifier import Classifier
from torchsvm.files import PARTIAL, write_atomically
from torchsvm.model_file import DESCRIPTION, custom_kernel_name, load_model, save_model
from torchsvm.nn.backbones import extract

BACKBONE_ROWS = 256
PICTURES = ("confusion-matrix", "training-curves", "search", "decision-regions")


class RunFolder:
    """``metrics.json`` is written last, so a run that has it is whole."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.json"
        self.checkpoint = self.path / "checkpoint.ckpt"
        self.backbone = self.path / "backbone.safetensors"

    @classmethod
    def unused(cls) -> "RunFolder":
        paths = (Path("runs", f"run-{number}") for number in count(1))
        return cls(next(path for path in paths if not path.exists()))

    def files(self) -> list[Path]:
        """Those of the files here that a run writes."""
        known = [self.metrics, self.checkpoint, self.path / DESCRIPTION, self.backbone, self.config]
        known += [self.path / f"{name}.png" for name in PICTURES]
        return [path for path in known if path.exists()]

    def begin(self, config: str, keep: bool) -> None:
        """Claim the folder. Files that are not a run's stay."""
        self.path.mkdir(parents=True, exist_ok=True)
        for path in [*([] if keep else self.files()), *self.path.glob(f".*{PARTIAL}")]:
            path.unlink()
        if not self.config.exists():  # a resumed run's stays, in case resuming is refused
            write_atomically(self.config, config.encode())

    def finish(
        self,
        config: str,
        classifier: Classifier,
        backbone: nn.Module | None,
        metrics: dict[str, Any],
    ) -> None:
        self.metrics.unlink(missing_ok=True)
        if backbone is not None:
            state = {
                k: v.detach().cpu().clone().contiguous() for k, v in backbone.state_dict().items()
            }
            write_atomically(self.backbone, safetensors.torch.save(state))
        write_atomically(self.config, config.encode())
        save_model(classifier, self.path)
        write_atomically(self.metrics, json.dumps(metrics, indent=1).encode())

    def open(self) -> tuple[Classifier, nn.Module | None]:
        """The model and its backbone, if any. Custom classes are built as the config names them."""
        has_custom_kernel = custom_kernel_name(self.path) and self.config.exists()
        classifier = load_model(
            self.path, self._build("model", "kernel") if has_custom_kernel else None
        )
        if not classifier.about.get("has_backbone"):
            return classifier, None
        backbone = shaped(
            self._build("network", "backbone"), self._setting("network", "input_shape")
        )
        try:
            backbone.load_state_dict(safetensors.torch.load(self.backbone.read_bytes()))
        except (safetensors.SafetensorError, RuntimeError) as error:
            raise ValueError(
                f"{self.backbone} is damaged or of another backbone: {error}"
            ) from None
        return classifier, backbone.eval()

    def _setting(self, section: str, key: str) -> Any:
        import yaml

        return yaml.safe_load(self.config.read_bytes())[section].get(key)

    def _build(self, section: str, key: str) -> nn.Module:
        from jsonargparse import ArgumentError, ArgumentParser

        parser = ArgumentParser(exit_on_error=False)
        parser.add_argument(key, type=nn.Module)
        try:
            return parser.instantiate(parser.parse_object({key: self._setting(section, key)}))[key]
        except ArgumentError as error:
            raise ValueError(f"cannot build the {key} that {self.config} names: {error}") from None


def shaped(backbone: nn.Module, input_shape: list[int] | None) -> nn.Module:
    """The backbone, behind a layer that folds flat rows into its input's shape."""
    return nn.Sequential(nn.Unflatten(1, input_shape), backbone) if input_shape else backbone


def through(backbone: nn.Module | None, batches: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    """Batches of rows from files, as the SVM takes them."""
    for x, y, *_ in batches:
        if backbone is None:
            yield x, y
            continue
        runs = (slice(i, i + BACKBONE_ROWS) for i in range(0, x.shape[0], BACKBONE_ROWS))
        yield from extract(backbone, ((x[run], None if y is None else y[run]) for run in runs))


def load_network(folder: str | Path) -> nn.Sequential:
    """The backbone and SVM of a ``torchsvm fit`` run, from encoded inputs to class scores.

    It imports and builds the classes that the run's config names, so open only runs you trust.
    """
    classifier, backbone = RunFolder(folder).open()
    return nn.Sequential(backbone or nn.Identity(), nn.Flatten(), classifier.svm).eval()
