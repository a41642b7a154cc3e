"""How a model fares on labelled rows, gathered in flat memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

KEPT_VALUES = 1 << 21  # of a sample; they fix an area under a curve to three digits
STANDARD_ERRORS = 2.5  # luck gives a useless model this lead on under 1% of tries


class Tally(ABC):
    """Several models may add to one, as the folds of a cross-validation do.

    torchmetrics takes a second to import, which predicting should not pay, so tallies import it
    when they are used.

    Attributes:
        sample: Some rows' values and targets, for figures and pictures that need single rows.
    """

    def __init__(self) -> None:
        self.rows, self.sample = 0, Sample()

    @abstractmethod
    def add(self, predicted: Tensor, y: Tensor, ranking: Callable[[Tensor], Tensor]) -> None:
        """Encoded predictions and targets, on the CPU.

        `ranking` gives the rows at some places a score for each label.
        """

    @abstractmethod
    def report(self) -> dict[str, Any]:
        """JSON values: the number of ``rows``, the metrics, and those of ``guessing``."""

    @abstractmethod
    def guess(self) -> str | None:
        """A guess that scores as well as the model, if there is one."""

    def details(self, report: dict[str, Any]) -> list[str]:
        """Lines for people, on each class, label or target."""
        return []

    def table(self) -> str:
        """The `report`, for people to read."""
        report = self.report()
        lines = [
            f"{name} {_shown(name, report[name])} on {self.rows:,} rows "
            f"(guessing: {_shown(name, guess)})"
            for name, guess in report["guessing"].items()
            if report[name] is not None
        ]
        return "\n".join([*self.details(report), *lines])


class Sample:
    """All rows until they are too many, and from then on an ever smaller random share."""

    def __init__(self) -> None:
        self.parts: list[tuple[Tensor, Tensor]] = []
        self.chance, self.values = 1.0, 0
        self.generator = torch.Generator().manual_seed(0)

    def add(self, values_at: Callable[[Tensor], Tensor], y: Tensor) -> None:
        if not len(kept := self._drawn(len(y), self.chance)):
            return
        self.parts.append((values_at(kept).cpu(), y[kept]))
        self.values += self.parts[-1][0].numel()
        while self.values > KEPT_VALUES:
            values, y = self.rows()
            kept = self._drawn(len(y), 1 / 2)
            self.parts, self.chance = [(values[kept], y[kept])], self.chance / 2
            self.values = self.parts[0][0].numel()

    def rows(self) -> tuple[Tensor, Tensor]:
        values, y = map(torch.cat, zip(*self.parts, strict=True))
        return values, y

    def _drawn(self, count: int, chance: float) -> Tensor:
        return (torch.rand(count, generator=self.generator, device="cpu") < chance).nonzero()[:, 0]


def area_under_curve(scores: Tensor, is_positive: Tensor) -> float | None:
    """None unless there are rows of both kinds."""
    from torchmetrics.functional.classification import binary_auroc

    if is_positive.all() or not is_positive.any():
        return None
    # It would squash raw scores by a sigmoid, and so tie the large ones.
    ranks = scores.unique(return_inverse=True)[1].double()
    return float(binary_auroc(ranks / len(ranks), is_positive.long(), validate_args=False))


def figure(value: float | None, is_share: bool = True) -> str:
    """An error, unlike a share, is in the target's unit, and so may be of any size."""
    if value is None:
        return "undefined"
    return f"{value:.4f}" if is_share or 0.01 <= abs(value) < 100 else f"{value:.6g}"


def _shown(name: str, value: Any) -> str:
    return f"{value:,}" if name == "rows" else figure(value, name not in ("rmse", "mae"))


def lines_of(heading: str, entries: Sequence[dict[str, Any]]) -> list[str]:
    """A table with a line for each entry, whose first value is its ``label``."""
    names = [str(entry["label"]) for entry in entries]
    names = [name if name.isprintable() else repr(name) for name in names]
    pad, keys = max(len(heading), *map(len, names)), list(entries[0])[1:]
    cells = [[_shown(key, entry[key]) for key in keys] for entry in entries]
    lines = zip([heading, *names], [keys, *cells], strict=True)
    return [name.ljust(pad) + "".join(f"  {cell:>9}" for cell in line) for name, line in lines]


def label_entries(
    labels: Sequence[Any], hits: Tensor, true: Tensor, predicted: Tensor
) -> list[dict[str, Any]]:
    """Each class's or label's figures, from its counts of rows."""
    columns = {
        "precision": hits.double() / predicted.clamp_min(1),
        "recall": hits.double() / true.clamp_min(1),
        "f1": 2 * hits.double() / (true + predicted).clamp_min(1),
        "rows": true,
    }
    return [
        {"label": label} | {name: values[i].item() for name, values in columns.items()}
        for i, label in enumerate(labels)
    ]
