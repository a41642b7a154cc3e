"""Minibatch descent on a stack of dual problems.

Training runs in passes. A pass scores the rows, screens out those far from the margin, and steps
on minibatches of the rest until they are settled. Early passes see a growing sample of the rows,
so that most rows are screened by a good model before they ever cost a step. It ends when a fresh
look at the screened rows finds nothing left to settle.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchsvm.linalg import ascending
from torchsvm.solvers.exact import units
from torchsvm.solvers.exact.batch_choice import (
    choose_batch,
    first_batch_size,
    larger_batch_size,
    useful_size,
)
from torchsvm.solvers.exact.batch_step import batch_step
from torchsvm.solvers.exact.bounds import feasible_neighbours
from torchsvm.solvers.exact.budget import BudgetSearch
from torchsvm.solvers.exact.measures import least_spread, moments, spread, violates, violation
from torchsvm.solvers.exact.pass_kernel import LARGE_ROWS, PassKernel, RaggedKernel, repays_table
from torchsvm.solvers.exact.problems import Duals, put, take, total
from torchsvm.solvers.exact.splitting import OUTLYING, is_nearly_definite
from torchsvm.tiles.dense import Tiles
from torchsvm.tiles.positions import positions, round_length

GROWTH = 4  # of the sample, from pass to pass; all the earlier passes then cost a tenth of the last
SAMPLE_TOLERANCE = 0.3  # good enough to screen by
SCREEN = 0.3  # rows this close to the margin stay in a pass
RECHECK_SLACK = 1.25  # on the tolerance, so that a few stragglers do not cost another pass
THOROUGH_BELOW = 0.02  # a tolerance for which every screened row is looked at again
DAMPING = 2.0  # rho, in units of one over the typical coefficient
BIAS_STIFFNESS = 0.02, 0.07  # shares of rho and of the kernel's size
STIFF_ROWS = 192  # batches of fewer rows get a stiffer bias
PATIENCE = 12  # epochs of a pass, after which its batches double
MAX_EPOCHS = 200  # solvable problems take a few, so beyond this it gives up and warns
LEAST_EPOCH_ROWS = 1000  # so that a tiny problem gets enough steps too
RESCORE_ROWS = 2048  # at a time, between looks at whether the rest can be skipped
REGATHER_AT = 0.8  # of the open problems; dropping fewer would not repay copying the rest
SIZED_ROWS = 32  # tell the size of kernel values within a factor of two
COMPARED_ROWS = 64  # the same in both passes, so that their noise cancels
STEP_WORK = 3e6  # a step's fixed cost, in kernel values
BUDGET_TRIALS = 5  # a search for nu may take the effort of so many problems
BUDGET_TOLERANCE = 0.1  # of the tolerance; the default then keeps to nu within a hundredth of it
# Older checkpoints lack these.
NEWER_STATE = "early_scores", "unit", "reach", "condition", "is_tabled", "checked_spread"
LOCAL_OPTIMA = (
    "the kernel is far from positive definite on these rows, so training converged to one of many "
    "local optima: a smaller gamma usually does better"
)


@dataclass(frozen=True)
class Controls:
    """How to descend.

    Attributes:
        spare_work: What may go into a closer solution than `tolerance` asks for.
        ranks_finely: Whether scores that lie close together must still rank their rows.
        bias_penalty: What the bias's square counts for, beside a weight's.
        table_values: The room for a pass's Gram matrix.
    """

    has_bias: bool
    tolerance: float
    batch_size: int | None
    seed: int
    spare_work: float
    ranks_finely: bool = True
    bias_penalty: float = 0.0
    table_values: float = 0


class DualDescent:
    """Solves `duals`, whose rows are ``embedded[rows]`` in random order.

    The bias is the multiplier of ``sum(coef) = 0``, found by the method of multipliers.

    Attributes:
        unit: What each problem's errors count against: the margin, or a typical residual.
        reach: How far a typical coefficient moves its row's score; likewise 1 with a margin.
        checked_spread: That of all rows' scores, when they were last checked. A pass after a failed
            check need not be finer than the next check.
        unfinished: The problems that are not yet known to be solved.
        open: Those of them that are still being stepped on in this pass.
        active: The rows of each open problem that are in this pass.
        near: Their part of `duals`, copied out so that steps work on compact tensors.
        condition: On an accelerator, that of the pass's last batch, which stands for the next's.
        is_tabled: Whether the pass reads its kernel values from its whole Gram matrix.
        is_ragged: Whether each problem's pass has its own length. The rest of `active` then
            `is_padding`, which is held fixed and not scored.
    """

    open: Tensor
    active: Tensor
    near: Duals
    near_bias: Tensor
    kernel: PassKernel
    error: Tensor
    is_padding: Tensor | None = None
    condition: float | None = None
    is_tabled = False

    SAVED = (
        *("bias", "last_bias", "unit", "reach", "checked_spread", "unfinished"),
        *("open", "active", "in_pass", "early_scores"),
    )
    COUNTERS = (
        *("seen", "batch_size", "steps", "pass_steps", "effort"),
        *("has_local_optima", "condition", "is_tabled"),
    )

    def __init__(
        self,
        duals: Duals,
        bias: Tensor,
        tiles: Tiles,
        embedded: Tensor,
        rows: Tensor,
        controls: Controls,
        state: dict[str, Any] | None = None,
    ) -> None:
        self.duals, self.bias, self.controls = duals, bias, controls
        self.tiles, self.embedded, self.rows = tiles, embedded, rows
        problems, outputs, self.size = duals.coef.shape
        self.is_ragged = rows.is_cpu and problems > 1 and self.size > LARGE_ROWS
        self.generator = torch.Generator(rows.device)
        self.first_size = first_batch_size(problems, outputs, self.size, rows.is_cpu)
        self.batch_size = controls.batch_size or self.first_size
        self.unfinished = torch.arange(problems, device=rows.device)
        self.in_pass = torch.ones_like(rows, dtype=torch.bool)  # the given scores are current
        self.early_scores = duals.scores[..., :0]  # of the last rows, before they were trained on
        self.last_bias = bias.clone()  # at the start of the pass
        self.seen = self.steps = self.pass_steps = self.effort = 0
        self.has_local_optima = False
        some = embedded[rows[:1, :SIZED_ROWS]]
        values = tiles.tile(tiles.as_centres(some), some)[0]
        lengths = values.diagonal().abs()
        is_usual = lengths <= OUTLYING * lengths.quantile(0.75)
        usual = values[is_usual][:, is_usual]
        self.kernel_size = float(usual.abs().amax(1).mean()) or 1
        self.unit, self.reach = torch.ones_like(bias[:, :1]), torch.ones_like(bias[:, :1])
        self.least_spread = least_spread(controls.tolerance)
        self.checked_spread = bias.new_full([problems], self.least_spread)
        self.search: BudgetSearch | None = None
        if duals.budget is not None:
            kernel_range = float(usual.max() - usual.min()) or self.kernel_size
            self.search = BudgetSearch(duals, self.kernel_size, kernel_range)
        largest_coef = float((duals.upper - duals.lower).amin(1).max()) or 1
        self.first_coef = min(largest_coef, 3 / self.kernel_size)
        if state is None:
            self._next_pass()
        else:
            self._restore(state)

    @property
    def done(self) -> bool:
        return not len(self.open)

    @property
    def unsettled(self) -> int:
        """How many problems are not solved."""
        return len(self.unfinished) + (int(self.search.is_beyond.sum()) if self.search else 0)

    @property
    def is_polishing(self) -> bool:
        """Whether every row has been through a pass, so that the model has all but its digits."""
        return self.done or (self.seen == self.size and bool(self.error.max() <= SAMPLE_TOLERANCE))

    @property
    def is_exhausted(self) -> bool:
        trials = BUDGET_TRIALS if self.search else 1
        return self.effort > trials * MAX_EPOCHS * max(self.size, LEAST_EPOCH_ROWS)

    @property
    def tolerance(self) -> float:
        """Few rows leave few errors to cancel, and cost little to settle further. So this starts at
        a hundredth of what was asked for, and rises to that as the spare work is used up.
        """
        values = self.duals.coef.numel() * (1 + 10 * min(1, self.batch_size / self.size))
        used = (self.steps * STEP_WORK + self.effort * values) / self.controls.spare_work
        return self.controls.tolerance * min(max(used, 0.1), 1) ** 2

    def choose_batch(self) -> Tensor:
        """``(open problems, batch size)`` positions in the pass."""
        self.generator.manual_seed(self.controls.seed + self.steps)
        size = self.batch_size
        if self.move.is_cpu and self.controls.batch_size is None:
            size = useful_size(size, self.first_size, self.near.coef)
        how = self.kernel, size, self.generator, self.is_padding
        return choose_batch(self.move, self.near.is_free(), *how)

    def step(self, batch: Tensor) -> None:
        condition = self._move(batch)
        self.steps += 1
        self.effort += batch.shape[1]
        self.pass_steps += 1
        self._measure()
        self._review(condition)

    def go_on_with(self, tiles: Tiles, embedded: Tensor) -> None:
        """Score every row afresh with other tiles, and settle all problems again."""
        self.tiles, self.embedded = tiles, embedded
        self.unfinished, self.seen = torch.arange(len(self.rows), device=self.rows.device), 0
        self.in_pass.zero_()
        self._next_pass()

    def result(self) -> tuple[Duals, Tensor]:
        """The coefficients, scores and bias as they stand."""
        self._put_back()
        duals = self.duals
        is_plain_hinge = duals.ridge is None and not duals.sums_to_zero
        is_free = self.controls.has_bias and not self.controls.bias_penalty
        is_exact = self.done and is_free and is_plain_hinge
        bias = duals.best_bias() if is_exact else self.bias
        if duals.balance is not None:  # rows on the threshold, which may be many, stay inside it
            bias = bias + units.ON_THRESHOLD * torch.finfo(bias.dtype).eps * bias.abs()
        return duals, bias

    def state_dict(self) -> dict[str, Any]:
        self._put_back()
        state = {name: getattr(self, name) for name in (*self.SAVED, *self.COUNTERS)}
        state["search"] = self.search and self.search.state_dict()
        return state | {"coef": self.duals.coef, "scores": self.duals.scores}

    @property
    def _slack(self) -> Tensor:
        """What a step may leave undone in each problem's scores."""
        return self.tolerance / 20 * self.near_unit

    def _move(self, batch: Tensor) -> Tensor:
        """Move the batch's coefficients, and the pass's scores. Gives the batch's condition."""
        duals = self.near.at(batch)
        coef, condition = self._solve(duals, batch, self.kernel.gram(batch))
        self.near.scores += self.kernel.effect(coef - duals.coef, batch)
        return condition

    def _solve(self, duals: Duals, batch: Tensor, gram: Tensor) -> tuple[Tensor, Tensor]:
        """Set the batch's coefficients and the bias. It uses up `gram`; see `batch_step`."""
        # The bias answers an imbalance at once, which is a constant added to the kernel.
        gram += (stiffness := self._stiffness(batch.shape[1]))
        if not (self.tiles.traits.is_definite or self.has_local_optima):
            self.has_local_optima = not is_nearly_definite(gram, self.rho)
        bias = self.near_bias + stiffness * self._imbalance()
        how = self.rho, self._slack, not self.has_local_optima, self.condition
        coef, condition = batch_step(duals, gram, bias, *how)
        put(self.near.coef, batch, coef)
        self.near_bias = self.near_bias + stiffness * self._imbalance()
        return coef, condition

    def _restore(self, state: dict[str, Any]) -> None:
        state = {name: getattr(self, name) for name in NEWER_STATE} | state
        if self.search:
            self.search.load_state_dict(state["search"])
        self.duals.coef.copy_(state["coef"])
        self.duals.scores.copy_(state["scores"])
        for name in self.SAVED:
            setattr(self, name, state[name].to(self.rows.device, copy=True))
        for name in self.COUNTERS:
            setattr(self, name, state[name])
        self._gather()

    def _review(self, condition: Tensor) -> None:
        """Drop settled problems from the pass, and start the next pass after the last."""
        goal = max(self.tolerance, SAMPLE_TOLERANCE * (self.seen < self.size))
        unsettled = self.error > goal
        remaining, last = torch.stack([unsettled.sum(), condition]).tolist()  # in a single wait
        self.condition = None if condition.is_cpu else last
        if self.pass_steps > PATIENCE * max(1, self.active.shape[1] / self.batch_size):
            self.batch_size, self.pass_steps = larger_batch_size(self.batch_size, len(self.open)), 0
            self.condition = None
        if remaining <= REGATHER_AT * len(self.open) and self.seen == self.size:
            unsettled |= self._bring_inside(~unsettled, goal)
            remaining = int(unsettled.sum())
        if remaining <= REGATHER_AT * len(self.open):
            self._put_back()
            self.open, self.active = self.open[unsettled], self.active[unsettled]
            if remaining:
                self._gather(self.kernel.only(unsettled.nonzero()[:, 0]))
            else:
                self._next_pass()

    def _bring_inside(self, settled: Tensor, goal: float) -> Tensor:
        """Put settled problems' coefficients inside their bounds. Tells where that has to wait."""
        waiting = self.near.is_outside().any(1) & settled
        if not waiting.any():
            return waiting
        chosen = waiting.nonzero()[:, 0]
        bias, rho, screened = self.near_bias[chosen], self.rho[chosen], self.screened_sum[chosen]
        in_units, least = rho / self.near_unit[chosen], self.near_spread[chosen]
        for duals in feasible_neighbours(
            self.near.only(chosen),
            self.move[chosen],
            self.kernel.only(chosen),
            rho,
            self._stiffness(self.batch_size)[chosen],
        ):
            imbalance = self._imbalance_of(duals, bias) + screened
            error = self._error(duals.move(bias, rho), duals, in_units, imbalance, least)
            is_good = error <= goal
            self.near.coef[chosen[is_good]] = duals.coef[is_good]
            self.near.scores[chosen[is_good]] = duals.scores[is_good]
            waiting[chosen[is_good]] = False
            if not waiting.any():
                break
        self._measure()
        return waiting

    def _next_pass(self) -> None:
        problems, before, seen = self.unfinished, self.seen, self._sample_size()
        is_off = torch.zeros_like(problems, dtype=torch.bool)
        if self.search and before:
            is_off, seen = self._keep_to_budget(self.search, seen)
        elif 0 < before < seen and self.duals.has_margin:
            self.duals.clear_one_sided(before)
        duals = self.duals.map(lambda values: values[problems, :, :seen])
        bias, rho = self.bias[problems], self._damping(duals, self.reach[problems])
        # Until they are scored again, screened rows are best assumed to have kept their margins.
        shift = self.last_bias[problems] - bias
        duals.scores += shift * ~self.in_pass[problems, None, :seen]
        self.last_bias[problems] = bias
        is_recheck = before == seen and self.tolerance >= THOROUGH_BELOW and duals.has_margin
        self._rescore(duals, problems, bias, rho, may_skip=is_recheck)
        if before < seen and not duals.has_margin:
            bias = self._take_in(duals, before, bias, rho)
            rho = self._damping(duals, self.reach[problems])
        self.duals.scores[problems, :, :seen] = duals.scores
        if 0 < before < seen == self.size:
            mean, deviation = moments(self.duals.scores[..., : min(before, COMPARED_ROWS)])
            self.early_scores = (self.duals.scores[..., before:] - mean) / deviation
        move, unit = duals.move(bias, rho), self.unit[problems]
        near = (duals.distance_to_margin(bias) < SCREEN * unit[:, 0]) | violates(move, rho / unit)
        near |= duals.is_free() | duals.is_outside()
        if before == self.size:
            least = spread(duals.scores).clamp_min_(self.least_spread)
            self.checked_spread[problems] = least
            error = self._error(move, duals, rho / unit, self._imbalance_of(duals, bias), least)
            unsettled = (error > self.tolerance * RECHECK_SLACK) | is_off
            problems, near = problems[unsettled], near[unsettled]
        self.seen, self.pass_steps, self.condition = seen, 0, None
        self.unfinished = self.open = problems
        self.active = positions(near, at_least=self.batch_size)
        joins = torch.ones_like(self.active, dtype=torch.bool)
        if self.is_ragged:
            for own, count in zip(joins, near.sum(1).tolist(), strict=True):
                own[round_length(max(count, self.batch_size)) :] = False
        is_in = torch.zeros_like(self.in_pass[problems])
        self.in_pass[problems] = is_in.scatter_(1, self.active, joins)
        self.is_tabled = self._wants_table(duals, move, rho / unit)
        self._gather()

    def _wants_table(self, duals: Duals, move: Tensor, rho: Tensor) -> bool:
        rows, cost = self.active.shape[1], self.tiles.value_cost(self.embedded)
        if len(move) > 1 or rows**2 > self.controls.table_values or rows <= self.batch_size:
            return False
        restless = duals.is_free() | violates(move, rho, self.tolerance)
        return repays_table(cost, rows, int(restless.sum()))

    def _keep_to_budget(self, search: BudgetSearch, wanted: int) -> tuple[Tensor, int]:
        """Which problems need another trial, and how many of the `wanted` rows the pass takes."""
        problems, is_sample = self.unfinished, self.seen < self.size
        goal = SAMPLE_TOLERANCE / 2 if is_sample else BUDGET_TOLERANCE * self.tolerance
        how = problems, self.seen, goal, self.unit[problems], is_sample
        is_off, factor, self.unit[problems] = search.adjust(*how)
        for values in (self.duals.coef, self.duals.scores, self.bias, self.last_bias):
            values[problems] *= factor
        if not is_sample or is_off.any():
            return is_off, self.seen
        search.grow(problems, self.seen, wanted)
        return is_off, wanted

    def _take_in(self, duals: Duals, first: int, bias: Tensor, rho: Tensor) -> Tensor:
        """Set the units by the new rows, which start at `first`. Returns the bias.

        Steps keep a `balance` but are slow to reach one, so the new rows bring their part of it.
        """
        problems, typical = self.unfinished, units.typical_residual(duals, first, bias)
        if duals.balance is None:
            self.unit[problems] = self.reach[problems] = units.of_regression(typical)
            return bias
        if first or not duals.coef.any():
            duals.fill(first)
            self.duals.coef[problems, :, : duals.coef.shape[2]] = duals.coef
            self.in_pass[problems] = False
            self._rescore(duals, problems, bias, rho, may_skip=False)
            bias = self.bias[problems] = self.last_bias[problems] = duals.best_bias()
            growth = duals.coef.shape[2] / max(first, 1)
            typical = typical * growth if first else units.typical_residual(duals, 0, bias)
        found = units.of_one_class(typical, duals, self.kernel_size, self.controls.tolerance)
        self.unit[problems], self.reach[problems] = found
        return bias

    def _sample_size(self) -> int:
        if not self.seen and self.duals.coef.any():  # a warm start
            return self.size
        seen = self.size
        while seen // GROWTH >= max(self.seen + 1, self.batch_size):
            seen //= GROWTH
        # Even a small problem starts on a part, so that some rows are scored unseen.
        return seen - seen // 2 if seen == self.size and not self.seen else seen

    def _rescore(
        self, duals: Duals, problems: Tensor, bias: Tensor, rho: Tensor, may_skip: bool
    ) -> None:
        """Score the rows that sat out the last pass, those nearest the margin first.

        With `may_skip`, it stops after a slice in which no row has crossed the margin.
        """
        if self.is_ragged and len(problems) > 1:
            for one in (slice(i, i + 1) for i in range(len(problems))):
                own = duals.only(one)
                self._rescore(own, problems[one], bias[one], rho[one], may_skip)
            return
        rows, stale = self.rows[problems], ~self.in_pass[problems, : duals.coef.shape[2]]
        if not (targets := positions(stale)).numel():
            return
        support = positions(duals.coef.any(1))
        centres = self.tiles.as_centres(self.embed(rows.gather(1, support)))
        coef, size = take(duals.coef, support), 4 * RESCORE_ROWS
        if may_skip:
            distance = duals.distance_to_margin(bias).masked_fill_(~stale, torch.inf)
            targets = ascending(distance)[:, : targets.shape[1]]
            size = min(max(256, 1 << (self.size // 16).bit_length()), RESCORE_ROWS)
        for part in targets.split(size, 1):
            scores = self.tiles.expand(coef, centres, self.embed(rows.gather(1, part)))
            put(duals.scores, part, scores)
            if may_skip:
                move = duals.at(part).move(bias, rho)
                moves = violates(move, rho / self.unit[problems], self.tolerance)
                ranked = distance.gather(1, part)
                # Copies of one row can fill a slice, and say nothing of the rows behind them.
                is_varied = (ranked.diff() != 0).float().mean() > 1 / 2
                if is_varied and not (moves & stale.gather(1, part)).any():
                    break

    def _gather(self, kernel: PassKernel | None = None) -> None:
        """Copy out the open problems' pass. A `kernel` already has its rows."""
        if self.done:
            return
        is_counted = self.in_pass[self.open]
        if self.is_ragged:
            lengths = is_counted.sum(1).tolist()
            self.active = self.active[:, : max(lengths)]
            self.is_padding = ~is_counted.gather(1, self.active)
            is_counted.scatter_(1, self.active, True)
        self.near = self.duals.map(lambda values: take(values[self.open], self.active))
        numbers = self.rows[self.open].gather(1, self.active)
        if self.is_padding is None:
            self.kernel = kernel or PassKernel(self.tiles, self.embed(numbers))
            # A resumed run may have less memory.
            if self.is_tabled and self.active.shape[1] ** 2 <= self.controls.table_values:
                self.kernel = self.kernel.tabulated()
        else:
            self.near.hold(self.is_padding)
            own = (self.embed(each[:n]) for each, n in zip(numbers, lengths, strict=True))
            parts = kernel.parts if isinstance(kernel, RaggedKernel) else list(own)
            self.kernel = RaggedKernel(self.tiles, parts, max(lengths))
        self.near_bias, self.near_unit = self.bias[self.open], self.unit[self.open]
        self.near_reach, self.near_spread = self.reach[self.open], self.checked_spread[self.open]
        screened = self.duals.excess()[self.open] * ~is_counted[:, None]
        screened[..., self.seen :] = 0
        self.screened_sum = screened.sum(2, keepdim=True)
        self._measure()

    def _put_back(self) -> None:
        if self.done:
            return
        for name in ("coef", "scores"):
            values = getattr(self.duals, name)[self.open]
            put(values, self.active, getattr(self.near, name))
            getattr(self.duals, name)[self.open] = values
        self.bias[self.open] = self.near_bias

    def _measure(self) -> None:
        self.rho = self._damping(self.near, self.near_reach)
        self.move = self.near.move(self.near_bias, self.rho)
        rho = self.rho / self.near_unit
        self.error = self._error(self.move, self.near, rho, self._imbalance(), self.near_spread)

    def _imbalance(self) -> Tensor:
        return self._imbalance_of(self.near, self.near_bias) + self.screened_sum

    def _imbalance_of(self, duals: Duals, bias: Tensor) -> Tensor:
        excess, penalty = duals.excess().sum(2, keepdim=True), self.controls.bias_penalty
        return excess.sub_(bias, alpha=penalty) if penalty else excess

    def _stiffness(self, size: int) -> Tensor:
        """Stiffer settles the bias sooner, but conditions a batch of many rows badly."""
        of_rho, of_kernel = BIAS_STIFFNESS
        factor = 10 if self.has_local_optima else min(max(STIFF_ROWS / size, 1), 10)
        free = (of_rho * self.rho + of_kernel * self.kernel_size) * (
            factor * self.controls.has_bias
        )
        return free / (1 + free * penalty) if (penalty := self.controls.bias_penalty) else free

    def _damping(self, duals: Duals, reach: Tensor) -> Tensor:
        """``rho``, which puts coefficients on the scale of scores."""
        size, count = total(duals.coef.abs()), total(duals.coef.sign().abs_())
        typical = torch.where(count > 0, size / count, self.first_coef)
        return DAMPING * reach / typical.clamp_min(1e-6 * self.first_coef)

    def _error(
        self, move: Tensor, duals: Duals, rho: Tensor, imbalance: Tensor, least: Tensor
    ) -> Tensor:
        """The typical violation, for `rho` in each problem's `unit`, and its `least` spread."""
        error = violation(move, rho, imbalance if self.controls.has_bias else None)
        if not (self.controls.ranks_finely and duals.has_margin):
            return error
        return error / spread(duals.scores).maximum(least)

    def embed(self, rows: Tensor) -> Tensor:
        """The embedded rows of these numbers."""
        return self.embedded.index_select(0, rows.flatten()).unflatten(0, rows.shape)
