"""Scores of a model on labelled batches."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

MAX_REPORTED_MATRIX = 200  # classes; a larger matrix would swell the report beyond reading
STANDARD_ERRORS = 2.5  # luck gives a useless model this lead on under 1% of tries


def confusion(predict: Callable[[Any], Tensor], batches: Iterable[Any], classes: int) -> Tensor:
    """Counts of true (rows) against predicted classes. A last row holds labels that are unknown."""
    # Not at the top: it takes a second to import, which predicting should not pay.
    from torchmetrics.functional.classification import multiclass_confusion_matrix

    counts = torch.zeros(classes + 1, classes + 1, dtype=torch.int64)
    for x, y, *_ in batches:
        truth = torch.as_tensor(y)
        truth = truth.where((truth >= 0) & (truth < classes), classes)
        counts += multiclass_confusion_matrix(
            predict(x).cpu(), truth, classes + 1, validate_args=False
        )
    return counts[:, :-1]


def report(counts: Tensor, classes: Sequence[Any]) -> dict[str, Any]:
    """A `confusion` as JSON values. Rows with an unknown label count as wrong."""
    hits, true, predicted = counts.diagonal().double(), counts[:-1].sum(1), counts.sum(0)
    columns = {
        "precision": hits / predicted.clamp_min(1),
        "recall": hits / true.clamp_min(1),
        "f1": 2 * hits / (true + predicted).clamp_min(1),
        "rows": true,
    }
    result = {
        "accuracy": float(hits.sum() / counts.sum().clamp_min(1)),
        "rows": int(counts.sum()),
        "rows_with_unknown_labels": int(counts[-1].sum()),
        "classes": [
            {"label": label} | {name: values[i].item() for name, values in columns.items()}
            for i, label in enumerate(classes)
        ],
    }
    if len(classes) <= MAX_REPORTED_MATRIX:
        result["confusion_matrix"] = counts[:-1].tolist()
    return result


def beats_guessing(counts: Tensor) -> bool:
    """Whether a `confusion` shows more than luck, in accuracy or in the classes' mean recall.

    Class weights give up accuracy for recall, and so may finding a rare class. A model that
    ignores its input has neither. Rows of a single class can show nothing against the model.
    """
    known = counts[:-1].double()
    hits, true, rows = known.diagonal(), known.sum(1), known.sum()
    if (present := true > 0).sum() < 2:
        return True
    commonest = true.max() / rows
    accuracy = hits.sum() / rows, commonest, commonest * (1 - commonest) / rows
    # Guessing each class as often as the model predicts it would recall that share of it.
    share, sizes = (known.sum(0) / rows)[present], true[present]
    variance = (share * (1 - share) / sizes).mean() / len(sizes)
    recall = (hits[present] / sizes).mean(), share.mean(), variance
    # On a handful of rows nothing is beyond luck, so there it is enough to halve the errors.
    return any(
        score - guess > min(STANDARD_ERRORS * spread.sqrt(), (1 - guess) / 2)
        for score, guess, spread in (accuracy, recall)
    )


def table(result: dict[str, Any]) -> str:
    """A `report` for people to read."""
    labels = [str(row["label"]) for row in result["classes"]]
    labels = [label if label.isprintable() else repr(label) for label in labels]
    pad = max(5, *map(len, labels))
    lines = [f"{'class':{pad}}  precision  recall      f1       rows"]
    lines += [
        label.ljust(pad) + "  {precision:9.4f}  {recall:6.4f}  {f1:6.4f}  {rows:9,}".format(**row)
        for label, row in zip(labels, result["classes"], strict=True)
    ]
    lines.append(f"accuracy {result['accuracy']:.4f} on {result['rows']:,} rows")
    if unknown := result["rows_with_unknown_labels"]:
        lines.append(f"{unknown:,} rows have a label that training never saw; they count as wrong")
    return "\n".join(lines)
