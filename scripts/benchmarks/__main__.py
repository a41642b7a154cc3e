"""Measures torchsvm's accuracy, speed and memory. Run nothing else meanwhile.

Each command is a module of this folder with `add_options(parser)` and `run(arguments)`.
"""

import argparse
import sys
from importlib import import_module

from measuring import ROOT, machine

COMMANDS = {
    "sets": "the public sets, beside scikit-learn's SVC and scikit-learn-intelex",
    "plot": "draw accuracy against fit time, from the figures of `sets`",
    "tables": "one-hot tables, data with few support vectors, and tiny fits, beside peers",
    "matrix": "other kernels, settings, layouts, sizes and interfaces, beside peers",
    "tasks": "whole tasks: linear models, tuning, probabilities, tables and start-up",
    "other-tasks": "regression, outliers and several labels beside peers, and from files",
    "probabilities": "the log loss of default probabilities on small and uneven data",
    "covtype": "all of covtype beside a random forest: fitting, and tuning from the raw file",
    "switches": "accuracy and rare-class recall on both sides of each switch of the defaults",
    "linear": "linear fits: objectives on hard rows, and time on text beside LinearSVC",
    "classes": "hundreds of classes beside scikit-learn's SVC, and pairs shared by two ranks",
    "scale": "streamed training on millions of generated rows",
    "kills": "kill --overwrite runs, and check the model that each leaves",
    "heads": "small networks with a softmax head and with SVM heads",
    "frozen-heads": "an RBF head beside logistic regression, on a frozen ResNet-18",
    "text": "text files with no options beside scikit-learn, a million documents, and embeddings",
    "images": "a folder of images beside a timm loop and scikit-learn's SVC",
    "loss": "the time of HingeLoss beside cross-entropy",
    "device": "two workloads for a GPU",
}


def main():
    program = "python scripts/benchmarks"
    parser = argparse.ArgumentParser(
        program,
        description=__doc__.splitlines()[0],
        epilog=f"Run '{program} COMMAND --help' for a command's options.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(sys.argv[1:2]).command
    sys.path += [str(ROOT / folder) for folder in ("scripts", "tests")]  # they generate data
    command = import_module(name.replace("-", "_"))  # only now, as each needs other libraries
    parser = argparse.ArgumentParser(f"{program} {name}", description=command.__doc__)
    command.add_options(parser)
    arguments = parser.parse_args(sys.argv[2:])
    print(machine(), flush=True)
    command.run(arguments)


if __name__ == "__main__":
    main()
