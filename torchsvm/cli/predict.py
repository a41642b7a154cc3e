"""``torchsvm predict``"""

import csv
import re
import sys
from collections.abc import Sequence
from typing import Any

from torchsvm.cli.saved_model import make_parser, open_run

FORMULA = re.compile(r"\s*(?![+-]+\d*\.?\d*$)[=+\-@].", re.DOTALL)


def run(arguments: Sequence[str]) -> None:
    parser = make_parser("predict")
    parser.add_argument("--probabilities", action="store_true", help="add a column for each class")
    parser.add_argument(
        "--verbatim", action="store_true", help="do not put ' before labels that look like formulas"
    )
    options = parser.parse_args(arguments)
    model, batches = open_run(options, labels=False)
    labels = [label if options.verbatim else _as_text(label) for label in model.task.labels]
    header = ["label", *(f"p({label})" for label in model.task.labels if options.probabilities)]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for number, (x, *_) in enumerate(batches):
        if options.probabilities:
            indices, shares = model.predict_with_probabilities(x)
            pairs = zip(indices.tolist(), shares.tolist(), strict=True)
            rows = ([labels[index], *(f"{p:.6g}" for p in row)] for index, row in pairs)
        else:
            rows = ([labels[index]] for index in model.predict(x).tolist())
        if not number:  # after the first rows were scored, so that a refusal prints nothing
            writer.writerow(header)
        writer.writerows(rows)


def _as_text(label: Any) -> Any:
    """A spreadsheet would run a label such as ``=A1``; an apostrophe keeps it text."""
    return f"'{label}" if isinstance(label, str) and FORMULA.match(label) else label
