"""Accuracy against fit time, from benchmark.py's JSON and fits at looser tolerances."""

import argparse
import json
from pathlib import Path

import benchmark_data
from benchmark_tools import estimator, measure, warm_up
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

LOOSER_TOLERANCES = (1.0, 0.3)
PEERS = {"sklearn": ("scikit-learn", "s"), "intelex": ("scikit-learn-intelex", "^")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, help="benchmark.py's --json")
    parser.add_argument("picture", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    arguments = parser.parse_args()
    results = json.loads(arguments.figures.read_text())
    warm_up("torchsvm")
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    for axes, (name, options) in zip(
        figure.subplots(2, 3).flat, benchmark_data.LARGE.items(), strict=True
    ):
        data = benchmark_data.load(name, arguments.data)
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


if __name__ == "__main__":
    main()
