"""The work on one stack of dual problems. It does not depend on any other stack."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchsvm.solvers.exact.descent import STEP_WORK, Controls
from torchsvm.solvers.exact.problems import Duals, take
from torchsvm.solvers.exact.small import SMALL_TOLERANCE, SmallProblems
from torchsvm.solvers.exact.tiny import new_descent
from torchsvm.solvers.exact.training_rows import TrainingRows
from torchsvm.solvers.exact.unseen import unseen_scores
from torchsvm.solvers.solver import State
from torchsvm.tasks.task import DualStack
from torchsvm.tiles.positions import positions

CHECKED_ROWS = 64  # they give a typical error within a tenth
HELD_OUT_TOLERANCE = 3.0  # times the tolerance, for the worst violation of a model that calibrates


class Solution(NamedTuple):
    """`bias` has the outputs, and the others are ``(rows, slots)``. `scores` lack the bias."""

    coef: Tensor
    scores: Tensor
    bias: Tensor
    unseen: Tensor


class Part(NamedTuple):
    """Some outputs' part of a `Solution`: flat values, and their `places` in it."""

    places: Tensor
    outputs: Tensor | slice
    coef: Tensor
    scores: Tensor
    bias: Tensor
    unseen: Tensor | None

    @classmethod
    def of(
        cls, stack: DualStack, slots: int, bias: Tensor, *values: Tensor, unseen: Tensor | None
    ) -> Part:
        """`values` are the coefficients and the scores. Padding is left out."""
        parts = [places_of(stack, slots), *values, *([] if unseen is None else [unseen])]
        parts = [part.flatten() for part in parts]
        if not stack.is_real.all():
            real = stack.is_real.flatten().nonzero()[:, 0]
            parts = [part.index_select(0, real) for part in parts]
        places, coef, scores, *rest = parts
        return cls(places, stack.outputs, coef, scores, bias.flatten(), rest[0] if rest else None)

    def write(self, solution: Solution) -> None:
        places = self.places.to(device := solution.bias.device)
        solution.bias[self.outputs] = self.bias.to(device)
        for name in ("coef", "scores", "unseen"):
            if (values := getattr(self, name)) is not None:
                getattr(solution, name).view(-1).scatter_(0, places, values.to(device))


def places_of(stack: DualStack, slots: int) -> Tensor:
    """Where a stack's coefficients lie among all ``(rows, slots)``."""
    return stack.rows[:, None] * slots + stack.slots


def solve_small(
    stack: DualStack,
    slots: int,
    rows: TrainingRows,
    tolerance: float,
    held_out: Tensor | None,
    start: Solution | None = None,
) -> tuple[Part, Tensor]:
    """The solution of a stack of small problems, and the problems that need more work.

    The rows that are `held_out` join late, so that their scores until then are unseen ones.
    """
    numbers, unseen = stack.rows, None
    coef = scores = torch.zeros_like(stack.target)
    if start is not None and held_out is None:
        places = places_of(stack, slots)
        coef, scores = start.coef.take(places) * stack.is_real, start.scores.take(places)
    problems = SmallProblems.of(Duals.of(stack, coef, scores), rows, numbers)
    if held_out is not None:
        is_late = held_out.take(numbers)
        bias, _ = problems.settle(HELD_OUT_TOLERANCE * tolerance, is_late)
        unseen = stack.target[:, 0] - problems.slope + bias[:, None]
        unseen.masked_fill_(~is_late, float("nan"))
    bias, is_settled = problems.settle(SMALL_TOLERANCE * tolerance)
    part = Part.of(stack, slots, bias, *problems.result(), unseen=unseen)
    return part, (~is_settled).nonzero()[:, 0]


class OpenStack:
    """A descent on a stack, from the coefficients in `start` or from a `state`.

    Attributes:
        problems: Those that it is limited to, because `solve_small` has settled the others.
        is_rounded: Whether it computes with rounded rows.
    """

    def __init__(
        self,
        stack: DualStack,
        rows: TrainingRows,
        controls: Controls,
        start: Solution,
        state: State,
    ) -> None:
        self.rows, self.slots = rows, start.coef.shape[1]
        self.problems: Tensor | None = state.get("problems")
        self.is_rounded: bool = state.get("is_rounded", rows.is_rounded)
        if self.problems is not None:
            chosen = self.problems.to(stack.rows.device)
            some = {k: v[chosen] for k, v in vars(stack).items() if isinstance(v, Tensor)}
            stack = replace(stack, **some)  # type: ignore[arg-type]
        self.stack, places = stack, places_of(stack, self.slots)
        gave_up_rounding = rows.is_rounded and not self.is_rounded
        self.descent = new_descent(
            Duals.of(stack, start.coef.take(places) * stack.is_real, start.scores.take(places)),
            start.bias[stack.outputs].view(len(stack.rows), -1, 1).clone(),
            *(rows.exact if gave_up_rounding else rows.fastest),
            stack.rows,
            controls,
            state.get("descent"),
        )

    def step(self, batch: Tensor, work: float) -> bool:
        """Step on `batch`, and on more until `work` kernel values are spent. Tells if it ended."""
        descent = self.descent
        while True:
            if not descent.done:
                work -= STEP_WORK + batch.numel() * descent.active.shape[1]
                descent.step(batch)
            if descent.done and self.is_rounded and self._rounding_shows():
                self.is_rounded = False
                descent.go_on_with(*self.rows.exact)
            if (has_ended := descent.done or descent.is_exhausted) or work <= 0:
                return has_ended
            batch = descent.choose_batch()

    def part(self, unseen_work: float | None) -> Part:
        """The present state; with unseen scores, if there is work to spend on them."""
        (duals, bias), unseen = self.descent.result(), None
        if unseen_work is not None and self.problems is None:
            unseen = unseen_scores(self.descent, duals, bias, unseen_work)
        return Part.of(self.stack, self.slots, bias, duals.coef, duals.scores, unseen=unseen)

    def state_dict(self) -> State:
        own = {"is_rounded": self.is_rounded, "problems": self.problems}
        return own | {"descent": self.descent.state_dict()}

    def _rounding_shows(self) -> bool:
        """Whether the scores of some rows differ much from those that the unrounded rows give."""
        duals, rows, is_current = self.descent.duals, self.descent.rows, self.descent.in_pass
        support, some = positions(duals.coef.any(1)), positions(is_current)[:, :CHECKED_ROWS]
        numbers = (rows.gather(1, part) for part in (support, some))
        exact = self.rows.exact_scores(take(duals.coef, support), *numbers)
        error = (exact - take(duals.scores, some)) * take(is_current[:, None], some)
        size = (error / self.descent.unit).square().mean((1, 2)).max().sqrt()
        return bool(size > self.descent.controls.tolerance / 2)
