"""Finding out whose network a name or a folder is, and loading it."""

import json
import os
from importlib import import_module
from pathlib import Path

from torchsvm.files import cause_of
from torchsvm.importing import import_extra
from torchsvm.pretrained.network import Pretrained


def load_pretrained(name: str) -> Pretrained:
    """From a folder, or else from the Hugging Face Hub. No code that comes with it is run."""
    name = os.path.expanduser(name)
    try:
        library = _library_of(name)
        import_extra(library, library.replace("_", "-"), name)
        return import_module(f"torchsvm.pretrained.of_{library}").Network(name)
    except ImportError, MemoryError:
        raise
    except Exception as error:  # each library has errors of its own
        raise ValueError(f"cannot load the pretrained network {name}: {cause_of(error)}") from error


def _library_of(name: str) -> str:
    if _file(name, "modules.json"):
        return "sentence_transformers"
    if (config := _file(name, "config.json")) is None:
        raise FileNotFoundError("it has no config.json")
    return "transformers" if "model_type" in json.loads(config.read_bytes()) else "timm"


def _file(name: str, file: str) -> Path | None:
    if os.path.isdir(name):
        return path if (path := Path(name, file)).is_file() else None
    if os.path.exists(name) or os.path.isabs(name) or name.startswith("."):
        raise NotADirectoryError("there is no such folder")
    owner = name.partition("/")[0]
    extra = owner if owner in ("timm", "sentence-transformers") else "transformers"
    hub = import_extra("huggingface_hub", extra, name)
    try:
        return Path(hub.hf_hub_download(name, file))
    except (hub.errors.EntryNotFoundError, hub.errors.HfHubHTTPError) as error:
        if file != "config.json":
            return None
        raise FileNotFoundError(
            "it is no folder, and the Hugging Face Hub does not give it. A name looks like "
            f"timm/resnet18.a1_in1k. ({cause_of(error)})"
        ) from None
