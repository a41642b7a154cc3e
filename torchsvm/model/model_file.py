"""A model as a folder: ``model.json`` and one safetensors file. Nothing in it is ever executed.

The tensor file is named after its checksum and written first. Replacing ``model.json`` then
switches from one whole model to the next in a single step.
"""

import hashlib
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import safetensors.torch
import torch
from torch import Tensor, nn

from torchsvm.data.schema import Schema
from torchsvm.files import FolderInUseError, blaming, holding, write_together
from torchsvm.model.checks import check_classifier, check_description
from torchsvm.model.fitted import Classifier
from torchsvm.model.run_files import holds_run
from torchsvm.nn.calibration import Calibration
from torchsvm.nn.features import RandomFourierFeatures
from torchsvm.nn.kernel_names import describe_kernel, restore_kernel
from torchsvm.nn.svm import SVM, KernelBasis

FORMAT, VERSION = "torchsvm-model", 2
DESCRIPTION = "model.json"
POLL_SECONDS = 0.01  # about as long as the save that is waited for
T = TypeVar("T")


def save_model(classifier: Classifier, folder: str | os.PathLike[str]) -> None:
    """Write `classifier` into `folder`, in place of any model that was saved there."""
    folder = Path(folder)
    while True:
        _refuse_run(folder)
        with suppress(FolderInUseError), holding(folder):
            _refuse_run(folder)  # one may have come and gone meanwhile
            refuse_foreign_description(folder)
            return write_model(folder, *pack(classifier))
        time.sleep(POLL_SECONDS)


def write_model(
    folder: Path,
    description: dict[str, Any],
    tensors: dict[str, Tensor],
    companions: dict[Path, bytes] | None = None,
) -> None:
    """Switch a folder that the caller holds to this model. `companions` follow at once."""
    content = safetensors.torch.save(tensors)
    name = _tensor_file_name(content)
    text = json.dumps(description | {"tensors": name}, indent=1)
    files = {folder / name: content, folder / DESCRIPTION: text.encode()}
    write_together(files | (companions or {}))
    for old in folder.glob(f"tensors-{'[0-9a-f]' * 16}.safetensors"):
        if old.name != name:
            old.unlink()


def refuse_foreign_description(folder: Path) -> None:
    """Other programs write a ``model.json`` too. A damaged one is no loss, so it may go."""
    path = folder / DESCRIPTION
    with suppress(FileNotFoundError, ValueError):
        if not _is_description(json.loads(path.read_bytes())):
            raise FileExistsError(f"{path} was not written by torchsvm; choose another folder")


def load_model(folder: str | os.PathLike[str], kernel: nn.Module | None = None) -> Classifier:
    """Read a model or run folder. A model with a custom kernel needs an instance of it."""
    path = Path(folder)
    return build_model(path, *between_saves(path, read_model), kernel)


def between_saves(folder: Path, read: Callable[[Path], T]) -> T:
    """``read(folder)``, again if a save replaced the model meanwhile. It needs no write access."""
    while True:
        before = stamp(folder)
        try:
            result = read(folder)
        except (OSError, ValueError):
            if stamp(folder) == before:
                raise
        else:
            if stamp(folder) == before:
                return result


@torch.inference_mode(False)
def read_model(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """What `write_model` was given."""
    description = read_description(folder)
    with blaming(folder / DESCRIPTION):
        tensor_file = (folder / DESCRIPTION).with_name(description["tensors"])
    try:
        content = tensor_file.read_bytes()
    except FileNotFoundError:
        raise FileNotFoundError(f"{tensor_file} is missing; {DESCRIPTION} names it") from None
    if _tensor_file_name(content) != tensor_file.name:
        raise ValueError(f"{tensor_file} is truncated or damaged: its checksum is wrong")
    return description, safetensors.torch.load(content)


def read_description(folder: Path) -> dict[str, Any]:
    path = folder / DESCRIPTION
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no finished model: there is no {DESCRIPTION}")
    with blaming(path):
        description = json.loads(path.read_bytes())
        is_newer = _is_description(description) and description["version"] > VERSION
    if not _is_description(description):
        raise ValueError(f"{path} does not describe a torchsvm model")
    if is_newer:
        raise ValueError(
            f"{path} has format version {description['version']}, which is newer than this "
            f"torchsvm reads ({VERSION}); upgrade torchsvm"
        )
    return description


def build_model(
    folder: Path, description: dict[str, Any], tensors: dict[str, Tensor], kernel: nn.Module | None
) -> Classifier:
    """`unpack` for a description that anyone may have edited."""
    if custom_kernel_name(folder, description):
        # A missing or unfit kernel is the caller's mistake, and no damage to the file.
        kernel = restore_kernel(description["kernel"], kernel)
        try:
            kernel.load_state_dict(prefixed(tensors, "kernel."))
        except RuntimeError as error:
            raise ValueError(f"the model in {folder} has another kernel: {error}") from None
    with blaming(folder / DESCRIPTION):
        check_description(description, tensors)
        classifier = unpack(description, tensors, kernel)
        check_classifier(classifier)
    return classifier


def custom_kernel_name(folder: Path, description: dict[str, Any]) -> str | None:
    """The class of the kernel that `build_model` must be given, if any."""
    with blaming(folder / DESCRIPTION):
        return (description["kernel"] or {}).get("custom")


def prefixed(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The state dict of one part."""
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def pack(classifier: Classifier) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A model as plain JSON values and named tensors."""
    svm, calibration = classifier.svm, classifier.calibration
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
        "ties": svm.ties,
        "kernel": None if basis is None else describe_kernel(basis.kernel),
        "calibration": None if calibration is None else calibration.arguments(),
        "schema": None if classifier.schema is None else classifier.schema.to_dict(),
        "about": classifier.about,
    }
    return description, {k: v.detach().cpu().contiguous() for k, v in tensors.items()}


@torch.inference_mode(False)
def unpack(
    description: dict[str, Any], tensors: dict[str, Tensor], kernel: nn.Module | None = None
) -> Classifier:
    """The inverse of `pack`."""
    classes, width, schema = (description[key] for key in ("classes", "in_features", "schema"))
    basis = None
    if description["kernel"] is not None:
        kernel = restore_kernel(description["kernel"], kernel).to(tensors["coef"])
        kernel.load_state_dict(prefixed(tensors, "kernel."))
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
    svm.ties = description.get("ties", svm.ties)  # version 1 has none
    calibration = description["calibration"]
    return Classifier(
        svm,
        classes,
        None if calibration is None else Calibration(**calibration),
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


def _is_description(content: Any) -> bool:
    return isinstance(content, dict) and content.get("format") == FORMAT


def stamp(folder: Path) -> tuple[int, int] | None:
    """Changes whenever a model is saved there."""
    with suppress(OSError):
        status = (folder / DESCRIPTION).stat()
        return status.st_ino, status.st_mtime_ns
    return None


def _refuse_run(folder: Path) -> None:
    if holds_run(folder):
        raise FileExistsError(
            f"{folder} holds a run of torchsvm fit, whose config and metrics describe its own "
            "model; save into another folder"
        )
