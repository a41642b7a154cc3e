"""Accuracy against fit time, from the figures of `sets` and from fits at looser tolerances."""

import json
from pathlib import Path

import public_sets
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter
from measuring import estimator, measure, warm_up
from shared_options import add_data

LOOSER_TOLERANCES = (1.0, 0.3)
PEERS = {"sklearn": ("scikit-learn", "s"), "intelex": ("scikit-learn-intelex", "^")}


def add_options(parser):
    parser.add_argument("figures", type=Path, help="what `sets --json` wrote")
    parser.add_argument("picture", type=Path)
    add_data(parser)


def run(arguments):
    results = json.loads(arguments.figures.read_text())
    warm_up("torchsvm")
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    measured = {name: options for name, options in public_sets.LARGE.items() if name in results}
    if not measured:
        raise SystemExit(f"{arguments.figures} holds none of {', '.join(public_sets.LARGE)}")
    for place, (name, options) in enumerate(measured.items(), 1):
        axes = figure.add_subplot(2, 3, place)
        data = public_sets.load(name, arguments.data)
        runs = [
            measure(estimator("torchsvm", options | {"tol": tol}), *data)
            for tol in LOOSER_TOLERANCES
        ]
        runs.append(results[name]["torchsvm"])
        points = ([run[key] for run in runs] for key in ("fit", "accuracy"))
        axes.plot(*points, "o-", label="torchsvm: tol 1, 0.3, default")
        for peer, (label, marker) in PEERS.items():
            runs = [results[name][peer]] if peer in results[name] else []
            axes.plot(
                *([run[key] for run in runs] for key in ("fit", "accuracy")), marker, label=label
            )
        axes.set(title=name, xscale="log", xlabel="fit, seconds", ylabel="test accuracy, %")
        axes.set_xticks([0.1, 0.3, 1, 3, 10, 30, 100])
        axes.xaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(arguments.picture, dpi=100)
