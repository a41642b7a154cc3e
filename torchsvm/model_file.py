"""A model as a folder: ``model.json`` and one safetensors file. Nothing in it is ever executed.

The tensor file is named after its checksum and written first. Replacing ``model.json`` then
switches from one whole model to the next in a single step.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import safetensors.torch
import torch
from torch import Tensor, nn

from torchsvm.classifier import Classifier
from torchsvm.data.schema import Schema
from torchsvm.files import write_atomically
from torchsvm.nn.calibration import Calibration
from torchsvm.nn.features import RandomFourierFeatures
from torchsvm.nn.kernel_names import describe_kernel, restore_kernel
from torchsvm.nn.svm import SVM, KernelBasis

FORMAT, VERSION = "torchsvm-model", 1
DESCRIPTION = "model.json"


def save_model(classifier: Classifier, folder: str | os.PathLike[str]) -> None:
    """Write `classifier` into `folder`, in place of any model that is there."""
    folder = Path(folder)
    description, tensors = pack(classifier)
    content = safetensors.torch.save(tensors)
    name = _tensor_file_name(content)
    text = json.dumps(description | {"tensors": name}, indent=1)
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / name, content)
    write_atomically(folder / DESCRIPTION, text.encode())
    for old in folder.glob(f"tensors-{'[0-9a-f]' * 16}.safetensors"):
        if old.name != name:
            old.unlink()


def load_model(folder: str | os.PathLike[str], kernel: nn.Module | None = None) -> Classifier:
    """Read a model or run folder. A model with a custom kernel needs an instance of it."""
    with _description(folder) as (path, description):
        tensor_file = path.with_name(description["tensors"])
        content = tensor_file.read_bytes()
        if _tensor_file_name(content) != tensor_file.name:
            raise ValueError(f"{tensor_file} is truncated or damaged: its checksum is wrong")
        return unpack(description, safetensors.torch.load(content), kernel)


def custom_kernel_name(folder: str | os.PathLike[str]) -> str | None:
    """The class of the kernel that `load_model` must be given, if any."""
    with _description(folder) as (_, description):
        return (description["kernel"] or {}).get("custom")


def pack(classifier: Classifier) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A model as plain JSON values and named tensors."""
    svm = classifier.svm
    basis = cast(KernelBasis | RandomFourierFeatures | None, svm.basis)
    tensors: dict[str, Tensor] = {"coef": svm.coef, "bias": svm.bias}
    if isinstance(basis, RandomFourierFeatures):
        tensors["frequencies"] = basis.frequencies
        tensors["phase"] = basis.projection()[1]
    elif basis is not None and basis.centres.is_sparse:
        tensors["centre_positions"] = basis.centres.coalesce().indices()
        tensors["centre_values"] = basis.centres.coalesce().values()
    elif basis is not None:
        tensors["centres"] = basis.centres
    if basis is not None:
        tensors |= {f"kernel.{name}": value for name, value in basis.kernel.state_dict().items()}
    if classifier.support is not None:
        tensors["support"] = classifier.support
    description = {
        "format": FORMAT,
        "version": VERSION,
        "classes": classifier.classes,
        "in_features": svm.in_features,
        "strategy": svm.strategy,
        "class_sizes": svm.class_sizes,
        "kernel": None if basis is None else describe_kernel(basis.kernel),
        "calibration": {k: float(v) for k, v in classifier.calibration.named_buffers()},
        "schema": None if classifier.schema is None else classifier.schema.to_dict(),
        "about": classifier.about,
    }
    return description, {k: v.detach().cpu().contiguous() for k, v in tensors.items()}


def unpack(
    description: dict[str, Any], tensors: dict[str, Tensor], kernel: nn.Module | None = None
) -> Classifier:
    """The inverse of `pack`."""
    classes, width, schema = (description[key] for key in ("classes", "in_features", "schema"))
    basis = None
    if description["kernel"] is not None:
        state = {
            k.removeprefix("kernel."): v for k, v in tensors.items() if k.startswith("kernel.")
        }
        kernel = restore_kernel(description["kernel"], kernel).to(tensors["coef"])
        kernel.load_state_dict(state)
        basis = _basis(kernel, tensors, width)
    svm = SVM(
        width,
        len(classes),
        description["strategy"],
        basis,
        tensors["coef"],
        tensors["bias"],
        description["class_sizes"],
    )
    return Classifier(
        svm,
        classes,
        Calibration(**description["calibration"]),
        None if schema is None else Schema.from_dict(schema),
        tensors.get("support"),
        description["about"],
    )


def _basis(
    kernel: nn.Module, tensors: dict[str, Tensor], width: int
) -> KernelBasis | RandomFourierFeatures:
    coef = tensors["coef"]
    if "centres" in tensors:
        return KernelBasis(kernel, tensors["centres"])
    if "centre_values" in tensors:
        parts = tensors["centre_positions"], tensors["centre_values"], (len(coef), width)
        return KernelBasis(
            kernel, torch.sparse_coo_tensor(*parts, check_invariants=True).coalesce()
        )
    features = RandomFourierFeatures(
        width, len(coef), kernel, orthogonal=False, seed=0, device=coef.device, dtype=coef.dtype
    )
    features.frequencies.copy_(tensors["frequencies"])
    features.phase.copy_(tensors["phase"])
    return features


def _tensor_file_name(content: bytes) -> str:
    return f"tensors-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"


@contextmanager
def _description(folder: str | os.PathLike[str]) -> Iterator[tuple[Path, dict[str, Any]]]:
    """The model's JSON. Whatever trips over its content is reported as damage to the file."""
    path = Path(folder) / DESCRIPTION
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no finished model: there is no {DESCRIPTION}")
    try:
        description = json.loads(path.read_bytes())
        if not isinstance(description, dict) or description.get("format") != FORMAT:
            raise ValueError(f"{path} does not describe a torchsvm model")
        if description["version"] > VERSION:
            raise ValueError(
                f"{path} has format version {description['version']}, which is newer than this "
                f"torchsvm reads ({VERSION}); upgrade torchsvm"
            )
        yield path, description
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None
