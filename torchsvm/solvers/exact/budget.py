"""Finds the C or the epsilon at which a problem's coefficients use up what `nu` allows them.

A nu problem has the solution of an ordinary one (Chang and Lin, 2001 and 2002), and the share of
its bounds that the coefficients use falls as C or epsilon rises. So this is a search for a root,
by secants inside a bracket, with one trial for each pass of the descent.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torchsvm.solvers.exact.problems import Duals

FIRST_SLOPE = 0.4  # of the share's logarithm against that of C or epsilon; it is at most 1 for C
LONGEST_STEP = math.log(8)  # a solution is a poor start for a problem further off
SLOWING = 3  # the most that a slope may fall by in one trial, since a loose solution lags
LEAST_EXCESS = -3.0  # stands in for the logarithm of zero
LEAST_SCALE = 0.25  # of the descent's unit; a narrower tube moves by shares of that, not of itself
ROUNDING = 0.1  # of a score, at the largest C that is tried
DOUBTED = 1e5  # C times the range of kernel values; a solution beyond takes ever more steps
HOPELESS = 8  # longest steps; a share that would need more is held up by the classes' overlap
NARROWEST = 5  # times the goal; the descent would not notice a move within such a bracket
MISLED, FINER = 5, 4  # times the goal, of a miss that calls for so much closer solutions
FINEST = 1e-4  # goal times unit, as at LIBSVM's tol; a miss is then a true jump of the share
SAMPLE_TRIALS = 4  # a sample may allow no such nu at all
SCALED_STEP = 0.3  # up to here, coefficients at their bounds are best kept there


class BudgetSearch:
    """Tensors are ``(problems, outputs, 1)``.

    Attributes:
        position: The tube or, without one, the logarithm of the factor on the bounds.
        last, last_excess: The trial before, and the logarithm of its coefficients over the budget.
        low, high: The bracket.
        trials: On the present rows.
        is_beyond: Whether the budget would need a C that rounding does not allow, or no C meets it.
    """

    SAVED = ("position", "last", "last_excess", "slope", "low", "high", "is_beyond", "trials")

    def __init__(self, duals: Duals, kernel_size: float, kernel_range: float) -> None:
        self.duals, self.position = duals, torch.zeros_like(duals.coef[..., :1])
        self.last, self.last_excess = self.position.clone(), self.position + torch.nan
        self.slope = self.position + FIRST_SLOPE
        self.low, self.high = self.position - torch.inf, self.position + torch.inf
        self.is_beyond = torch.zeros_like(self.position, dtype=torch.bool)
        self.trials = torch.zeros_like(self.position)
        cost = (duals.upper - duals.lower).amax(2, keepdim=True).clamp_min(1e-30)
        self.doubted = (DOUBTED / kernel_range / cost).log()
        if duals.tube is None:
            rounding = torch.finfo(cost.dtype).eps * kernel_size * math.sqrt(duals.coef.shape[2])
            self.least, self.most = self.low.clone(), (ROUNDING / rounding / cost).log()
            self._shift(slice(None), -(kernel_size * cost).log())
        else:
            self.least, self.most = self.position.clone(), self.high.clone()
            self.position += duals.tube[..., :1]

    def adjust(
        self, problems: Tensor, seen: int, goal: float, unit: Tensor, is_sample: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Move those that miss the budget of their first `seen` rows by over the share `goal`.

        Returns which have moved, the factor that their solutions are to be scaled by, and the
        descent's new `unit`.
        """
        assert self.duals.budget is not None
        used, budget = (
            values[problems, :, :seen].abs().sum(2, keepdim=True)
            for values in (self.duals.coef, self.duals.budget)
        )
        excess = (used / budget).log().nan_to_num_(0).clamp_min_(LEAST_EXCESS)
        at, slope = self.position[problems], self.slope[problems]
        scale = 1 if self.duals.tube is None else at + LEAST_SCALE * unit
        secant = (self.last_excess[problems] - excess) / (at - self.last[problems]) * scale
        slope = secant.maximum(slope / SLOWING).where(secant.isfinite(), slope)
        low, high = (
            at.where(excess > 0, self.low[problems]),
            at.where(excess < 0, self.high[problems]),
        )
        if self.duals.tube is not None and not is_sample:
            # A closed bracket that still misses came of loose solutions, which lag behind the tube.
            is_misled = (high - low <= NARROWEST * goal * scale) & (excess.abs() > MISLED * goal)
            is_misled &= unit > FINEST / goal
            unit = (unit / FINER).clamp_min(FINEST / goal).where(is_misled.any(1, True), unit)
            low, high = low.where(~is_misled, -torch.inf), high.where(~is_misled, torch.inf)
        aim = at + scale * (excess / slope).clamp(-LONGEST_STEP, LONGEST_STEP)
        aim = aim.where((aim > low) & (aim < high), (low + high) / 2)
        is_off = (excess.abs() > goal) & (high - low > NARROWEST * goal * scale)
        self.trials[problems] += 1
        if is_sample:
            is_off &= self.trials[problems] <= SAMPLE_TRIALS
        most = self.most[problems]
        if self.duals.tube is None and not is_sample:
            most = at.where(self._is_hopeless(problems, excess) & high.isinf(), most)
        step = aim.clamp(self.least[problems], most) - at
        can_move = step.abs() > goal * scale / 100
        self.is_beyond[problems] = is_off & (excess > 0) & ~can_move & (at >= most - goal)
        step = step.where(is_off & can_move, 0)
        for name, values in zip(self.SAVED[1:], (at, excess, slope, low, high), strict=False):
            getattr(self, name)[problems] = values
        self._shift(problems, step)
        is_scaled = (step < SCALED_STEP) & (self.duals.tube is None)
        return step.any(1).flatten(), (step * is_scaled).exp(), unit

    def grow(self, problems: Tensor, before: int, seen: int) -> None:
        """Start on more rows. The weights stay as they are, so they share the same sum."""
        self.low[problems], self.high[problems] = -torch.inf, torch.inf
        self.last_excess[problems], self.trials[problems] = torch.nan, 0
        self.is_beyond[problems] = False
        if self.duals.tube is None:
            own = self.duals.map(lambda values: values[problems, :, :before])
            size = own.coef.abs()
            held = size.where(~own.is_free()[:, None], 0).sum(2, keepdim=True)
            share = held / size.sum(2, keepdim=True).clamp_min(1e-30)
            self._shift(problems, share * math.log(before / seen))

    def state_dict(self) -> dict[str, Any]:
        values = {name: getattr(self.duals, name) for name in self._shifted}
        return values | {name: getattr(self, name) for name in self.SAVED}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for owner, names in ((self, self.SAVED), (self.duals, self._shifted)):
            for name in names:
                getattr(owner, name).copy_(state[name])

    def _is_hopeless(self, problems: Tensor, excess: Tensor) -> Tensor:
        at, fall = self.position[problems], self.last_excess[problems] - excess
        was_long = at - self.last[problems] > LONGEST_STEP / 2
        is_level = was_long & (at > self.doubted[problems]) & (excess > HOPELESS * fall)
        return is_level | self.is_beyond[problems]

    @property
    def _shifted(self) -> tuple[str, ...]:
        return ("lower", "upper", "budget") if self.duals.tube is None else ("tube",)

    def _shift(self, problems: Tensor | slice, step: Tensor) -> None:
        self.position[problems] += step
        if self.duals.tube is not None:
            self.duals.tube[problems] = self.position[problems]
            return
        for name in self._shifted:
            getattr(self.duals, name)[problems] *= step.exp()
