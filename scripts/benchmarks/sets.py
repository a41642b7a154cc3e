"""torchsvm beside scikit-learn's SVC and scikit-learn-intelex, given only C and gamma.

The slowest peer takes about ten minutes on all sets.
"""

import json
from pathlib import Path

import public_sets
from measuring import estimator, geometric_mean, mean_of, measure, warm_up
from processes import in_own_process
from shared_options import add_data, add_device, add_seeds, add_selection

PEERS = ["sklearn", "intelex"]
CASES = {name: (name, options) for name, options in public_sets.SETTINGS.items()}
CASES |= {
    "letter-linear": ("letter", {"C": 10, "kernel": "linear"}),
    "letter-poly": ("letter", {"C": 10, "kernel": "poly", "coef0": 1}),
    "letter-sigmoid": ("letter", {"C": 10, "kernel": "sigmoid", "gamma": 0.02}),
}


def measure_case(tool, case, arguments):
    name, options = CASES[case]
    data = public_sets.load(name, arguments.data)
    warm_up(tool)
    if tool != "torchsvm":
        return measure(estimator(tool, options), *data)
    options = options | {"device": arguments.device}
    runs = [measure(estimator(tool, options, seed), *data) for seed in range(arguments.seeds)]
    return mean_of(runs) | {"memory": runs[0]["memory"]}  # later fits reuse the first one's heap


def add_options(parser):
    add_data(parser)
    add_selection(parser, "--sets", CASES)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument(
        "--quick", action="store_true", help="leave out scikit-learn where it takes minutes"
    )
    add_seeds(parser)
    add_device(parser)
    parser.add_argument("--json", type=Path, help="also write the figures here")


def run(arguments):
    print("set             tool      accuracy    fit s  predict s  one row ms  memory MB")
    results, ratios = {}, {}
    for case in arguments.sets:
        results[case] = rows = {}
        is_skipped = arguments.quick and case in ("fashion", "covtype-93k")
        peers = [peer for peer in arguments.peers if not (is_skipped and peer == "sklearn")]
        for tool in ["torchsvm", *peers]:
            rows[tool] = row = in_own_process(measure_case, tool, case, arguments)
            times = f"{row['fit']:8.2f} {row['predict']:10.3f} {1e3 * row['one_row']:11.2f}"
            line = f"{case:15} {tool:9} {row['accuracy']:8.2f} {times} {row['memory']:10.0f}"
            print(line + "  unconverged" * bool(row["warned"]), flush=True)
        if peers:
            best = [min(rows[peer][key] for peer in peers) for key in ("fit", "predict")]
            ratios[case] = best[0] / rows["torchsvm"]["fit"], best[1] / rows["torchsvm"]["predict"]
            print(f"{case:15} {'speed-up':18} {ratios[case][0]:7.1f}x {ratios[case][1]:9.1f}x")
    if large := [ratio for case, ratio in ratios.items() if case in public_sets.LARGE]:
        fit, predict = map(geometric_mean, zip(*large, strict=True))
        print(f"geometric mean of {len(large)} large sets: fit {fit:.1f}x, predict {predict:.1f}x")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))
