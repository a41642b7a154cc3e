"""``torchsvm test``"""

import json
from collections.abc import Sequence

from torchsvm.cli.saved_model import make_parser, open_run


def run(arguments: Sequence[str]) -> None:
    parser = make_parser("test")
    parser.add_argument("--json", action="store_true", help="print one JSON object, not a table")
    options = parser.parse_args(arguments)
    model, batches = open_run(options, labels=True)

    from torchsvm.tasks.confusion import table

    task = model.task
    result = task.report(task.tally(model.predict, batches))
    if result["rows_with_unknown_labels"] == result["rows"]:
        raise ValueError(f"none of the labels is one that the model knows: {task.labels[:12]}")
    print(json.dumps(result) if options.json else table(result))
