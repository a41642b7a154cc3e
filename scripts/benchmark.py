"""torchsvm beside scikit-learn's SVC and scikit-learn-intelex, given only C and gamma.

Run nothing else meanwhile. The slowest peer takes about ten minutes on all sets.
"""

import argparse
import json
from pathlib import Path

import benchmark_data
from benchmark_tools import (
    estimator,
    geometric_mean,
    in_own_process,
    machine,
    mean_of,
    measure,
    warm_up,
)

CASES = {
    name: (name, options) for name, options in (benchmark_data.LARGE | benchmark_data.SMALL).items()
}
CASES |= {
    "letter-linear": ("letter", {"C": 10, "kernel": "linear"}),
    "letter-poly": ("letter", {"C": 10, "kernel": "poly", "coef0": 1}),
    "letter-sigmoid": ("letter", {"C": 10, "kernel": "sigmoid", "gamma": 0.02}),
}


def run(tool, case, arguments):
    name, options = CASES[case]
    data = benchmark_data.load(name, arguments.data)
    warm_up(tool)
    if tool != "torchsvm":
        return measure(estimator(tool, options), *data)
    options = options | {"device": arguments.device}
    return mean_of(
        [measure(estimator(tool, options, seed), *data) for seed in range(arguments.seeds)]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help="holds NAME/train.svm.gz and so on"
    )
    parser.add_argument("--sets", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--peers", nargs="*", choices=["sklearn", "intelex"], default=["sklearn", "intelex"]
    )
    parser.add_argument(
        "--quick", action="store_true", help="leave out scikit-learn where it takes minutes"
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="cpu", help="for torchsvm")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    print(machine())
    print("set             tool      accuracy    fit s  predict s  one row ms  memory MB")
    results, ratios = {}, {}
    for case in arguments.sets:
        results[case] = rows = {}
        is_skipped = arguments.quick and case in ("fashion", "covtype-93k")
        peers = [peer for peer in arguments.peers if not (is_skipped and peer == "sklearn")]
        for tool in ["torchsvm", *peers]:
            rows[tool] = row = in_own_process(run, tool, case, arguments)
            times = f"{row['fit']:8.2f} {row['predict']:10.3f} {1e3 * row['one_row']:11.2f}"
            line = f"{case:15} {tool:9} {row['accuracy']:8.2f} {times} {row['memory']:10.0f}"
            print(line + "  unconverged" * bool(row["warned"]), flush=True)
        if peers:
            best = [min(rows[peer][key] for peer in peers) for key in ("fit", "predict")]
            ratios[case] = best[0] / rows["torchsvm"]["fit"], best[1] / rows["torchsvm"]["predict"]
            print(f"{case:15} {'speed-up':18} {ratios[case][0]:7.1f}x {ratios[case][1]:9.1f}x")
    if large := [ratio for case, ratio in ratios.items() if case in benchmark_data.LARGE]:
        fit, predict = map(geometric_mean, zip(*large, strict=True))
        print(f"geometric mean of {len(large)} large sets: fit {fit:.1f}x, predict {predict:.1f}x")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
