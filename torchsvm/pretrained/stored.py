"""A pretrained network inside a run folder: in its library's format, named after its checksum."""

import shutil
from pathlib import Path

from torchsvm.files import cause_of, folder_checksum
from torchsvm.pretrained.loading import load_pretrained
from torchsvm.pretrained.network import Pretrained

PREFIX = "pretrained-"


def store_pretrained(network: Pretrained, run: Path) -> str:
    """The name of its folder in `run`, which the caller holds."""
    partial = run / f".{PREFIX}unfinished"
    shutil.rmtree(partial, ignore_errors=True)  # of a run that was killed
    try:
        network.save(partial)
        folder = run / f"{PREFIX}{folder_checksum(partial)}"
        if not _is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
            partial.rename(folder)
    except Exception as error:  # safetensors has its own for a full disk
        raise OSError(f"cannot write the pretrained network in {run}: {cause_of(error)}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return folder.name


def open_stored(folder: Path) -> Pretrained:
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is missing; copy the whole run folder")
    if not _is_whole(folder):
        raise ValueError(f"{folder} is incomplete or has been changed: its checksum is wrong")
    return load_pretrained(str(folder.absolute()))


def remove_others(run: Path, kept: str | None) -> None:
    for folder in run.glob(PREFIX + "[0-9a-f]" * 16):
        if folder.name != kept:
            shutil.rmtree(folder, ignore_errors=True)


def _is_whole(folder: Path) -> bool:
    return folder.name == PREFIX + folder_checksum(folder)
