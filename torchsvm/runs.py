"""A run's model with the user's own classes: its backbone and its kernel."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from torchsvm.data.schema import Schema
from torchsvm.files import blaming
from torchsvm.linalg import dense_like
from torchsvm.model import model_file
from torchsvm.model.encoding import RawRows
from torchsvm.model.fitted import Model
from torchsvm.model.libsvm_file import is_libsvm_file, read_libsvm
from torchsvm.model.packing import pack, prefixed
from torchsvm.model.run_files import CONFIG, has_run_config
from torchsvm.nn.backbones import extract
from torchsvm.pretrained import Pretrained
from torchsvm.pretrained.network import tensors_of
from torchsvm.pretrained.stored import open_stored, store_pretrained

BACKBONE_ROWS = 256  # at a time, since a backbone's activations are far larger than its input
BACKBONE = "backbone."  # before the names of its tensors
SEPARATE_BACKBONE = "backbone.safetensors"  # where release 0.2 kept them


def pack_run(
    model: Model, backbone: nn.Module | None, config: str, folder: Path
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The model with all that opening it needs, so that one step replaces all of it.

    A pretrained network goes into `folder` at once, under a name that no other network has.
    """
    description, tensors = pack(model)
    description["about"]["has_backbone"] = backbone is not None
    if isinstance(backbone, Pretrained):
        parts = _parts(config) | {"pretrained": store_pretrained(backbone, folder)}
        return description | {"parts": parts}, tensors
    for name, value in ({} if backbone is None else backbone.state_dict()).items():
        tensors[BACKBONE + name] = value.detach().cpu().clone().contiguous()
    return description | {"parts": _parts(config)}, tensors


def open_model(folder: str | Path) -> tuple[Model, nn.Module | None]:
    """The model and its backbone, if any. It imports and builds the classes that the run names."""
    if is_libsvm_file(Path(folder)):
        return read_libsvm(Path(folder)), None
    return model_file.between_saves(Path(folder), _open)


def load_network(folder: str | Path) -> nn.Sequential:
    """The model of a ``torchsvm fit`` run, from raw rows or a datamodule's inputs to its scores.

    Its ``classes`` name the scores.
    It imports and builds the classes that the run names, so open only runs you trust.
    """
    model, backbone = open_model(folder)
    encoding: list[nn.Module]
    if model.schema is not None and model.schema.strings:
        own, pretrained = (None, backbone) if model.schema.embedded else (backbone, None)
        encoding, backbone = [StringRows(model.schema, pretrained)], own
    else:
        encoding = [] if model.schema is None else [RawRows(model.schema)]
    body = nn.Identity() if backbone is None else backbone
    network = nn.Sequential(*encoding, body, nn.Flatten(), model.svm).eval()
    network.classes = list(model.task.labels)  # type: ignore[assignment]
    return network


class StringRows(nn.Module):
    """The features of a table with text or images, on the device that the module is on.

    It takes what `Schema.encode` does; or, if they are all there is, images of Pillow's or the
    tensors that the pretrained `network` takes.
    """

    divisors: Tensor

    def __init__(self, schema: Schema, network: Any) -> None:
        super().__init__()
        self.schema, self.network = schema, network
        self.register_buffer("divisors", torch.tensor(schema.embedding_divisors), persistent=False)

    def forward(self, rows: Any) -> Tensor:
        network, like = self.network, self.divisors
        if self.schema.embedding_width == self.schema.num_features:
            if isinstance(rows, Tensor) and not (
                self.schema.has_images and rows.is_floating_point()
            ):
                raise ValueError("a tensor must hold images as the network's library prepares them")
            if isinstance(rows, Tensor | Mapping):
                inputs = {"pixel_values": rows} if isinstance(rows, Tensor) else tensors_of(rows)
                return network(**{k: v.to(like.device) for k, v in inputs.items()}) / self.divisors
            if self.schema.has_images and isinstance(rows, list | tuple):
                return dense_like(network.embed(rows), like) / self.divisors
        return dense_like(self.schema.encode(rows, network), like)


def shaped(backbone: nn.Module, input_shape: list[int] | None) -> nn.Module:
    """The backbone, behind a layer that folds flat rows into its input's shape."""
    return nn.Sequential(nn.Unflatten(1, input_shape), backbone) if input_shape else backbone


def through(backbone: nn.Module | None, batches: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    """Batches of rows from files, as the SVM takes them."""
    for batch in batches:
        parts = [part for part in batch if part is not None]
        if backbone is None:
            yield tuple(parts)
            continue
        runs = (slice(i, i + BACKBONE_ROWS) for i in range(0, parts[0].shape[0], BACKBONE_ROWS))
        yield from extract(backbone, ([part[run] for part in parts] for run in runs))


def _open(folder: Path) -> tuple[Model, nn.Module | None]:
    description, tensors = model_file.read_model(folder)
    has_kernel = model_file.custom_kernel_name(folder, description)
    source = folder / model_file.DESCRIPTION
    parts: Any = description.get("parts")
    has_backbone = model_file.has_backbone(folder, description)
    weights = prefixed(tensors, BACKBONE)
    if parts is None and (has_backbone or (has_kernel and has_run_config(folder))):
        source = folder / CONFIG  # release 0.2 named the classes only there
        with blaming(source):
            parts = _parts(source.read_text("utf-8"))
        weights = _separate_weights(folder / SEPARATE_BACKBONE) if has_backbone else {}
    kernel = _build(parts, "kernel", source) if has_kernel and parts else None
    model = model_file.build_model(folder, description, tensors, kernel)
    if model.schema is not None and model.schema.embedded:
        with blaming(source):
            stored = (folder / model_file.DESCRIPTION).with_name(parts["pretrained"])
        return model, open_stored(stored)
    if not (has_backbone or weights):
        return model, None
    backbone = _build(parts, "backbone", source)
    try:
        backbone = shaped(backbone, parts.get("input_shape"))
        backbone.load_state_dict(weights)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"the weights do not fit the backbone in {source}: {error}") from None
    return model, backbone.eval()


def _parts(config: str) -> dict[str, Any]:
    import yaml

    try:
        sections = yaml.safe_load(config)
    except yaml.YAMLError as error:
        raise ValueError(error) from None
    network, kernel = sections["network"], sections["model"]["kernel"]
    parts = {key: network[key] for key in ("backbone", "input_shape") if network.get(key)}
    return parts if isinstance(kernel, str) else parts | {"kernel": kernel}


def _separate_weights(path: Path) -> dict[str, torch.Tensor]:
    try:
        return safetensors.torch.load(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None


@contextmanager
def classes_in_any_argument() -> Iterator[None]:
    """Build a ``class_path`` also where its argument is typed `Any`, as ``model.kernel`` is."""
    from jsonargparse import set_parsing_settings
    from jsonargparse._common import get_parsing_setting

    before = get_parsing_setting("instantiate_subclass_spec_in_any")
    set_parsing_settings(instantiate_subclass_spec_in_any=True)
    try:
        yield
    finally:
        set_parsing_settings(instantiate_subclass_spec_in_any=before)


def _build(parts: Any, key: str, source: Path) -> nn.Module:
    from jsonargparse import ArgumentError, ArgumentParser

    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument(key, type=nn.Module)
    try:
        with classes_in_any_argument():
            return parser.instantiate(parser.parse_object({key: parts[key]}))[key]
    except (ArgumentError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"cannot build the {key} that {source} names: {error}") from None
