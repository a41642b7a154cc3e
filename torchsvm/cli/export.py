"""``torchsvm export``"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from torchsvm.cli import COMMANDS, say


def run(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("torchsvm export", description=COMMANDS["export"])
    parser.add_argument("run", help="a run folder, or a folder that SVC.save wrote")
    parser.add_argument("file", type=Path, help="the file to write: .onnx, or LIBSVM's .model")
    parser.add_argument("--overwrite", action="store_true", help="replace the file if it exists")
    options = parser.parse_args(arguments)
    if options.file.exists() and not options.overwrite:
        raise FileExistsError(f"{options.file} exists; pass --overwrite to replace it")

    from torchsvm.export import export_model
    from torchsvm.runs import open_model

    model, backbone = open_model(options.run)
    preparations = export_model(model, options.file, backbone)
    say(f"Wrote {options.file}")
    if preparations:
        say("Prepare its inputs like this. The file's metadata has the details, as preparation.")
        say("\n".join(f"  {line}" for line in preparations))
