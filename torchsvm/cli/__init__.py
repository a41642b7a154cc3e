"""The ``torchsvm`` command. Each command's imports wait until it has been chosen."""

import argparse
import atexit
import gc
import os
import sys
import warnings
from collections.abc import Sequence

from torchsvm import __version__
from torchsvm.importing import import_quickly

COMMANDS = {
    "fit": "train a model from files or a YAML config",
    "tune": "search C and gamma by cross-validation, then train the best",
    "test": "score a trained model on labelled files",
    "predict": "write a trained model's predictions for files, as CSV",
    "export": "write a trained model as ONNX, or in LIBSVM's format",
}
FULL_CARD = "Lower model.memory_mb or network.batch_size, free the GPU, or use the CPU."


def _free_triton() -> None:
    """Triton, which Lightning imports if it is there, lists frozen objects as leaks at exit."""
    if "triton" in sys.modules:
        gc.unfreeze()


def main(arguments: Sequence[str] | None = None) -> None:
    is_own_process = arguments is None
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        "torchsvm",
        description="Support vector machines in PyTorch.",
        epilog="Run 'torchsvm COMMAND --help' for a command's options.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1]).command
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
        try:
            module = import_quickly(f"{__name__}.{command}")
            if is_own_process:  # the libraries stay to the end, so no collection need visit them
                gc.freeze()
                atexit.register(_free_triton)
            module.run(arguments[1:])
        except BrokenPipeError:  # as in `torchsvm predict ... | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(141)
        except KeyboardInterrupt:
            sys.exit(130)
        except (ValueError, OSError, ImportError, MemoryError) as error:
            say(f"torchsvm {command}: error: {error}")
            sys.exit(1)
        except RuntimeError as error:
            if type(error).__name__ != "OutOfMemoryError":  # torch's, which is not imported here
                raise
            say(f"torchsvm {command}: error: {'.'.join(str(error).split('.')[:3])}. {FULL_CARD}")
            sys.exit(1)


def say(text: str) -> None:
    """Progress and logs go to stderr, so that stdout holds results alone."""
    print(text, file=sys.stderr)
