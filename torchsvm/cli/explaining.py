"""What a run shows of its model: the most telling words, and the worst mistakes among images."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch

from torchsvm.data.store.dataset import StoredDataset
from torchsvm.data.strings.terms import decoded
from torchsvm.model.fitted import Model
from torchsvm.tasks import Classification, OneClass, Regression
from torchsvm.training.datamodule import Blocks

WORDS, MISTAKES = 10, 24


def telling_words(model: Model, rows: StoredDataset) -> dict[str, list[tuple[str, float]]]:
    """For each label, the terms with the largest weights in its favour. Only if it is linear."""
    schema = model.schema
    if (
        schema is None
        or not schema.counted
        or model.svm.basis is not None
        or schema.task == OneClass.name
    ):
        return {}
    names, weights = _weights_by_label(model)
    found: dict[str, list[tuple[str, float]]] = {name: [] for name in names}
    first = sum(column.width for column in schema.inputs)
    for column in schema.counted:
        own = weights[first : (first := first + column.width)]
        values, places = own.topk(min(WORDS, len(own)), dim=0)
        hashes = decoded(column)[0][places.numpy()]
        terms = rows.strings.terms(column, np.unique(hashes).tolist())
        heading = f"{column.name}: " * (len(schema.counted) > 1)
        for name, best, sizes in zip(names, hashes.T.tolist(), values.T.tolist(), strict=True):
            pairs = zip(best, sizes, strict=True)
            found[name] += [(heading + terms[h], float(f"{w:.3g}")) for h, w in pairs if w > 0]
    return {name: sorted(words, key=lambda word: -word[1])[:WORDS] for name, words in found.items()}


def _weights_by_label(model: Model) -> tuple[list[str], torch.Tensor]:
    svm, names = model.svm, list(map(str, model.task.labels))
    coef = svm.coef.detach().cpu()
    if isinstance(model.task, Regression):
        sides = [f"{side} {name}" for side in ("higher", "lower") for name in names]
        return sides, torch.cat([coef, -coef], 1)
    if len(svm.pairs.T):  # each class's mean over its pairs
        ahead, behind = svm.pairs.cpu()
        sums = coef.new_zeros(len(coef), len(names)).index_add_(1, ahead, coef)
        return names, sums.index_add_(1, behind, coef, alpha=-1) / (len(names) - 1)
    return names, coef


class Mistake(NamedTuple):
    margin: float
    path: str
    true: Any
    predicted: Any


class WorstMistakes(defaultdict[str, list[Mistake]]):
    """By split, the images whose own class is furthest behind."""

    def __init__(self) -> None:
        super().__init__(list)

    def add(self, split: str, model: Model, rows: Any) -> None:
        task, first = model.task, 0
        if not (isinstance(task, Classification) and model.schema and model.schema.has_images):
            return
        for x, targets, _ in Blocks(rows):
            scores, y = model.scores(x).cpu(), torch.from_numpy(targets)
            predicted, margins = task.decide(scores), task.margins(scores, y.clamp_min(0))
            wrong = ((predicted != y) & (y >= 0)).nonzero()[:, 0]
            wrong = wrong[margins[wrong].argsort()[:MISTAKES]]
            for row, path in zip(wrong, rows.cells(first + wrong.numpy()), strict=True):
                labels = task.labels[y[row]], task.labels[predicted[row]]
                self[split].append(Mistake(float(margins[row]), path, *labels))
            self[split] = sorted(self[split], key=lambda mistake: mistake.margin)[:MISTAKES]
            first += len(y)
