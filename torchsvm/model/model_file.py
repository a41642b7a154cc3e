"""A model as a folder: ``model.json`` and one safetensors file. Nothing in it is ever executed.

The tensor file is named after its checksum and written first. Replacing ``model.json`` then
switches from one whole model to the next in a single step.
"""

import hashlib
import json
import operator
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from torchsvm.files import FolderInUseError, blaming, holding, write_together
from torchsvm.model.checks import check_description, check_model
from torchsvm.model.fitted import Model
from torchsvm.model.packing import FORMAT, pack, prefixed, refuse_newer, unpack
from torchsvm.model.run_files import holds_run
from torchsvm.nn.kernel_names import restore_kernel

DESCRIPTION = "model.json"
POLL_SECONDS = 0.01  # about as long as the save that is waited for


def save_model(model: Model, folder: str | os.PathLike[str]) -> None:
    """Write `model` into `folder`, in place of any model that was saved there."""
    folder = Path(folder)
    while True:
        _refuse_run(folder)
        with suppress(FolderInUseError), holding(folder):
            _refuse_run(folder)  # one may have come and gone meanwhile
            refuse_foreign_description(folder)
            return write_model(folder, *pack(model))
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


def load_model(folder: str | os.PathLike[str], kernel: nn.Module | None = None) -> Model:
    """Read a model or run folder. A model with a custom kernel needs an instance of it."""
    path = Path(folder)
    description, tensors = between_saves(path, read_model)
    if has_backbone(path, description):
        raise ValueError(f"the SVM in {folder} sits on a backbone; use torchsvm.load_network")
    return build_model(path, description, tensors, kernel)


def between_saves[T](folder: Path, read: Callable[[Path], T]) -> T:
    """``read(folder)``, again if a save replaced the model meanwhile. It needs no write access."""
    while True:
        before = stamp(folder)
        try:
            result = read(folder)
        except OSError, ValueError:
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
        if _is_description(description):
            description["version"] = operator.index(description["version"])
    if not _is_description(description):
        raise ValueError(f"{path} does not describe a torchsvm model")
    refuse_newer(description, path)
    return description


def build_model(
    folder: Path, description: dict[str, Any], tensors: dict[str, Tensor], kernel: nn.Module | None
) -> Model:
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
        model = unpack(description, tensors, kernel)
        check_model(model, has_backbone(folder, description))
    return model


def has_backbone(folder: Path, description: dict[str, Any]) -> bool:
    with blaming(folder / DESCRIPTION):
        return bool(description["about"].get("has_backbone"))


def custom_kernel_name(folder: Path, description: dict[str, Any]) -> str | None:
    """The class of the kernel that `build_model` must be given, if any."""
    with blaming(folder / DESCRIPTION):
        return (description["kernel"] or {}).get("custom")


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
