"""``torchsvm predict``"""

import csv
import re
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torchsvm.cli.saved_model import make_parser, open_run

if TYPE_CHECKING:
    from torch import Tensor

    from torchsvm.model.fitted import Model

FORMULA = re.compile(r"\s*(?![+-]+\d*\.?\d*$)[=+\-@].", re.DOTALL)
TARGET_DIGITS = 12  # a target may lie far from zero, as a time does
Columns = list[tuple[Any, list[Any]]]  # each with its heading


def run(arguments: Sequence[str]) -> None:
    parser = make_parser("predict")
    parser.add_argument("--probabilities", action="store_true", help="add a column for each class")
    parser.add_argument("--scores", action="store_true", help="add the decision scores")
    parser.add_argument("--id", "--data.id", help="a column to repeat; by default that of training")
    parser.add_argument(
        "--verbatim", action="store_true", help="do not put ' before text that looks like a formula"
    )
    options = parser.parse_args(arguments)
    model, batches = open_run(options, labels=False)
    as_text = str if options.verbatim else _as_text
    writer, has_header = csv.writer(sys.stdout, lineterminator="\n"), False
    for x, *ids in batches:
        first = 0
        for scores in model.score_chunks(x):
            columns = _columns(model, scores, as_text, options.scores, options.probabilities)
            if options.id is not None:
                own = ids[0][first : (first := first + len(scores))]
                columns.insert(0, (options.id, [as_text(cell or "") for cell in own]))
            headings, cells = zip(*columns, strict=True)
            if not has_header:  # after the first rows were scored, so that a refusal prints nothing
                has_header = bool(writer.writerow(as_text(str(heading)) for heading in headings))
            writer.writerows(zip(*cells, strict=True))


def _columns(
    model: Model, scores: Tensor, as_text: Any, with_scores: bool, with_probabilities: bool
) -> Columns:
    task, predicted = model.task, model.task.decide(scores).numpy(force=True)
    if task.name == "regression":
        columns = list(_numbers(task.labels, predicted, TARGET_DIGITS))
    elif task.name == "multilabel":
        columns = list(zip(task.labels, predicted.T.tolist(), strict=True))
    elif task.name == "one_class":
        columns = [("label", task.answers(predicted).tolist())]
    else:
        names = [as_text(label) if isinstance(label, str) else label for label in task.labels]
        columns = [("label", [names[index] for index in predicted.tolist()])]
    if with_scores and task.name != "regression":
        values = task.decision_scores(scores)
        headings = (
            [f"score({label})" for label in task.labels] if values.shape[1] > 1 else ["score"]
        )
        columns += _numbers(headings, values)
    if with_probabilities:
        values = task.probabilities(model.checked_calibration(), scores)
        columns += _numbers([f"p({label})" for label in task.labels], values)
    return columns


def _numbers(
    headings: Sequence[Any], values: Any, digits: int = 6
) -> Iterator[tuple[Any, list[str]]]:
    for heading, column in zip(headings, values.T.tolist(), strict=True):
        yield heading, [f"{value:.{digits}g}" for value in column]


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell such as ``=A1``; an apostrophe keeps it text."""
    return f"'{cell}" if FORMULA.match(cell) else cell
