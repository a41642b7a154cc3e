"""``torchsvm test``"""

import json
from collections.abc import Sequence

from torchsvm.cli.saved_model import make_parser, open_run


def run(arguments: Sequence[str]) -> None:
    parser = make_parser("test")
    parser.add_argument("--json", action="store_true", help="print one JSON object, not a table")
    options = parser.parse_args(arguments)
    model, batches = open_run(options, labels=True)
    if not (tally := model.tally(batches)).rows:
        raise ValueError("every label is missing")
    if (result := tally.report()).get("rows_with_unknown_labels") == tally.rows:
        known = model.task.labels[:12]
        raise ValueError(f"none of the labels is one that the model knows: {known}")
    print(json.dumps(result) if options.json else tally.table())
