"""Rounds of descent on kept rows, with a survey of all rows between them if not all are kept."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchsvm.data import ArrayDataset, Dataset
from torchsvm.data.sampling import stratified_sample
from torchsvm.linalg import tensor_like
from torchsvm.nn.svm import SVM
from torchsvm.solvers.newton import needs
from torchsvm.solvers.newton.blocks import Block, Source
from torchsvm.solvers.newton.curvature import Geometry, Preconditioner
from torchsvm.solvers.newton.descent import Descent, penalty
from torchsvm.solvers.newton.survey import Survey, present_coef, step_rows
from torchsvm.solvers.plan import Plan
from torchsvm.solvers.sgd import setup
from torchsvm.solvers.sgd.features import Features
from torchsvm.solvers.sgd.solver import TRIAL_ROWS, TRIAL_ROWS_PER_FEATURE, memory_at
from torchsvm.solvers.sgd.whitening import column_moments
from torchsvm.solvers.solver import Machine, Ranks, Solver, State

ROUNDINGS = 1000  # of the objective; a smaller gap would drown in them
WORST_OUTPUT = 5  # times that; a few slow outputs of thousands should not hold up the others
ROUGH = 50  # times that, for a model that only calibrates or starts the next round
ROUGH_STEPS = 200  # by then the objective is roughly right, even if its bound lags
FINE, SPARE_WORK = 0.01, 1e10  # Newton steps close a gap this much further, for a tenth of a second
DOUBT = 0.1  # of a round's gain; its bound rests on a sample, and errs by less than that
FINEST = 1e-5  # of the gap that they aim for unasked; float32 sums can show little less
MAX_STEPS, MAX_ROUNDS = 2000, 12  # of a descent and a fit; both are many times the usual
LEAST_EPOCH_STEPS = 32  # so that they outweigh the validating and saving after each epoch
LINEAR_SAMPLE_ROWS, WHITENED_INPUTS = 1024, 128  # enough to centre and scale; whitening is for SGD
COMMON_VARIANCE = 3  # times a median entry's column's; tf-idf is quickest at more, counts at less
HELD_SHARE, HELD_ROWS = 0.25, 4096  # the most to hold out at first; as many fix a slope within 3%
LEAST_HELD_ROWS, LEAST_HELD_OF_STRATUM = 1000, 20  # with fewer, calibration needs several trials
HELD_VALUES = 1 << 17  # of their slots; calibrating on more would show in the time of a fit
HELD_SCORES = 1 << 24  # calibration also scores them on all outputs


class NewtonSolver(Solver):
    """It stops on a duality gap. All processes share a survey, and the first takes the descents.

    The first round leaves some rows out, and so gives calibration a trial for little extra work.

    Attributes:
        rows: Those kept, of which each stands for `factors` rows.
        held: Those that the first round left out, and `early` is where it ended.
        anchor: Where the last round began. Each output's objective was `surveyed` there.
        bound: The least that each output's objective can be, as far as the last round tells.
    """

    SAVED = ("point", "early", "anchor", "bound", "surveyed")
    COUNTERS = ("steps", "round", "done", "converged", "loss", "gap")

    point: Tensor
    early: Tensor
    anchor: Tensor
    bound: Tensor
    surveyed: Tensor
    round: int
    descent: Descent | None
    survey: Survey | None

    def __init__(
        self, plan: Plan, data: Dataset, device: torch.device, ranks: Ranks, start: State | None
    ) -> None:
        super().__init__(plan, data, device, ranks, start)
        self.features = Features(plan, self.kernel, data.num_features, self.like)
        self.trial_rows = max(TRIAL_ROWS, TRIAL_ROWS_PER_FEATURE * self.features.size)
        self.total_cost = plan.settings.C * float((data.total_weights * plan.weights).sum())
        self._fit_features(data)
        if ranks.size > 1:  # machines round differently, and eigenvectors magnify that
            self._load_features(ranks.from_first(self._features_state()))
        self._start(data)

    @property
    def progress(self) -> dict[str, float]:
        return {"loss": self.loss, "gap": self.gap}

    def batches(self) -> Iterator[Tensor]:
        """Row numbers: the next of a survey, or all that are kept."""
        while True:
            yield torch.from_numpy(self.rows if self.survey is None else self.survey.next_rows())

    def step(self, batch: Tensor) -> None:
        if self.done:
            return
        self.steps += 1
        if self.survey is not None:
            self.survey.step(batch.cpu().numpy())
            if self.survey.seen < len(self.data):
                return
        is_over = False
        if not self.ranks.rank:
            is_over = self._descend() if self.survey is None else self._conclude(self.survey)
        if self.ranks.size > 1:
            is_over, shared = self.ranks.from_first((is_over, self._shared()))
            self._load_shared(shared)
        self.survey = self._new_survey() if is_over else None
        if is_over or self.done:
            self.descent = None

    def machine(self) -> Machine:
        return Machine(self._svm(self.point))

    def early_trial(self) -> tuple[SVM, np.ndarray] | None:
        if not len(self.held):
            return None
        return self._svm(self.early if self.round else self.point), self.held

    def trial(self, data: ArrayDataset) -> SVM:
        other = copy.copy(self)
        settings, other.ranks = replace(self.plan.settings, max_iter=-1), Ranks()
        other.plan = replace(self.plan, settings=settings, is_calibrated=False)
        other._start(data)
        other._run(max(self.steps, 1))
        return other.machine().svm

    def memory(self) -> State:
        whitening, weights, bias = self.features.whitening, self.point[:, :-1], self.point[:, -1]
        if self.features.basis is None:
            bias = bias + weights @ whitening.mean
            coordinates = whitening.to_coordinates(weights) / whitening.penalty
        else:
            coordinates = weights * whitening.penalty.rsqrt()
        return memory_at(torch.cat([coordinates, bias[:, None]], 1), self.features, self.data)

    def state_dict(self) -> State:
        parts = {"descent": self.descent, "survey": self.survey}
        state: State = {name: part and part.state_dict() for name, part in parts.items()}
        state |= {
            name: torch.from_numpy(getattr(self, name)) for name in ("rows", "factors", "held")
        }
        return state | self._shared() | self._features_state() | {"block": self.source.block_rows}

    def load_state_dict(self, state: State) -> None:
        self._load_features(state)
        self._load_shared(state)
        self.source = Source(self.data, self.features, self.stratum_weights)
        self.source.block_rows = state["block"]  # memory_mb may have changed
        self.rows, self.factors, self.held = (
            state[name].cpu().numpy() for name in ("rows", "factors", "held")
        )
        self.descent = self.survey = None
        if state["survey"]:
            self.survey = self._new_survey()
            self.survey.load_state_dict(state["survey"])
        if state["descent"] and not self.ranks.rank:
            self.descent = self._new_descent()
            self.descent.load_state_dict(state["descent"])

    @property
    def _goal(self) -> float:
        """The duality gap to stop at, as a share of the objective."""
        return max(
            needs.GAP_PER_TOL * self.plan.settings.tol, ROUNDINGS * torch.finfo(self.like.dtype).eps
        )

    def _fit_features(self, data: Dataset) -> None:
        plan, features = self.plan, self.features
        sample = setup.draw_sample(plan, data, *([] if plan.size else [LINEAR_SAMPLE_ROWS]))
        sample = features.fit(sample, 1 / self.total_cost, WHITENED_INPUTS)
        mean, variance = features.whitening.mean, features.whitening.penalty.reciprocal()
        if plan.size:
            mean = torch.zeros_like(mean)
        else:
            variance = column_moments(sample, mean, plan.settings.fit_intercept)[1]
        if not plan.size and data.is_sparse and sample.nnz:
            # A rare column is as large as the others when it does occur, so it gets no larger step.
            usual = np.median(variance.numpy(force=True)[sample.indices[:: 1 + sample.nnz // 4096]])
            variance += COMMON_VARIANCE * float(usual)
        self.geometry = Geometry(mean, variance)

    def _start(self, data: Dataset) -> None:
        """Set out from zero on these rows."""
        plan, self.data = self.plan, data
        self.source = Source(data, self.features, self.stratum_weights)
        self.room = needs.room(plan.settings, self.task, data, plan.size, self.like.element_size())
        self.epoch_steps = max(LEAST_EPOCH_STEPS, -(-len(data) // step_rows(self.source)))
        self.point = self.like.new_zeros(self.task.outputs, self.features.size + 1)
        self.early = self.anchor = self.point
        self.bound = self.like.new_zeros(self.task.outputs)
        self.surveyed = torch.full_like(self.bound, torch.inf)
        self.steps = self.round = 0
        self.loss = self.gap = 1.0
        self.done = self.converged = False
        self.descent = self.survey = None
        rng, count = np.random.default_rng(plan.settings.seed), self._kept_count()
        is_all = count >= len(data)
        self.rows = np.arange(len(data)) if is_all else stratified_sample(data, count, rng)
        strata = data.strata_of(self.rows)
        weight = np.ones(len(strata)) if data.weight is None else data.weight[self.rows]
        is_held = self._held_out(strata, weight, rng)
        # Each stratum keeps its total weight, so that the round solves the model's own problem.
        shares = np.bincount(strata, weight * ~is_held, data.num_strata).clip(1e-30)
        self.factors = (data.total_weights / shares)[strata] * ~is_held
        self.held = self.rows[is_held]

    def _held_out(
        self, strata: np.ndarray, weight: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Which of the first round's rows it leaves out. None, if too few can be spared."""
        counts = np.bincount(strata[weight > 0], minlength=self.task.strata)
        spare = HELD_SHARE * counts
        most = min(HELD_ROWS, HELD_VALUES // self.task.slots) // len(counts)
        quotas = np.minimum(spare, max(most, LEAST_HELD_OF_STRATUM))
        typical = np.quantile(spare[counts > 0], 0.5, method="lower")
        is_enough = quotas.sum() >= LEAST_HELD_ROWS and typical >= LEAST_HELD_OF_STRATUM
        has_folds = self.plan.settings.probability or self.data.groups is not None
        has_folds |= self.task.strata == 1  # a rough solution says little about a rare label
        is_wanted = is_enough and self.plan.is_calibrated and not has_folds
        quotas *= is_wanted * min(1, HELD_SCORES / self.task.outputs / max(quotas.sum(), 1))
        chance = quotas / counts.clip(1) * (counts >= 1 / HELD_SHARE)
        return (rng.random(len(strata)) < chance[strata]) & (weight > 0)

    def _kept_count(self) -> int:
        """From the third round on, which few fits need, each keeps several times more rows."""
        wanted, with_features, without_features = self.room
        fits = with_features if self.plan.size or self.data.on_disk else without_features
        return max(
            1,
            min(
                max(wanted, min(wanted * needs.ROUNDS ** max(self.round - 1, 0), with_features)),
                fits,
            ),
        )

    def _new_survey(self) -> Survey:
        return Survey(self.source, self.point, self.geometry, self._kept_count(), self.ranks)

    def _blocks(self) -> list[Block]:
        is_kept = bool(self.plan.size) or len(self.rows) <= self.room.with_features
        blocks = list(self.source.blocks(self.rows, is_kept))
        factors = tensor_like(self.factors, self.like)
        self.own_costs = [block.cost for block in blocks]
        for block in blocks:
            block.cost = block.cost * factors[block.places]
        return blocks

    def _new_descent(self) -> Descent:
        settings, blocks = self.plan.settings, self._blocks()
        sizes = needs.row_values(self.data, self.plan.size), self.task.terms
        return Descent(blocks, self.point, Preconditioner(blocks, self.geometry, settings, *sizes))

    def _descend(self) -> bool:
        """One step. Tells whether a survey is due."""
        descent = self.descent = self.descent or self._new_descent()
        is_partial = len(self.rows) < len(self.data)
        is_first = not self.round and (is_partial or len(self.held) > 0)
        goal = self._goal
        aim = goal / (1 + is_partial)  # a survey needs some of the gap for itself
        is_exact = descent.preconditioner.has_hessians
        most_steps = MAX_STEPS
        if is_first and not (is_partial and is_exact):
            aim, most_steps = ROUGH * goal, ROUGH_STEPS
        elif is_exact and (descent.ridge or not descent.is_level().any()):
            finer = aim * max(FINE, (descent.preconditioner.work / SPARE_WORK) ** 2)
            aim = min(aim, max(finer, FINEST))
        standing = descent.assess()
        self._note(standing.objective, standing.gap)
        if descent.is_early or (self.gap > aim and descent.steps < most_steps):
            descent.advance(standing, aim * standing.objective)
            self.point = descent.point
            return False
        self.early = self.early if self.round else self.point
        self.bound = (standing.objective - standing.gap) * bool(self.round)
        self.round += 1
        if is_partial:
            return True
        if is_first:
            self.factors = np.ones(len(self.rows))
            for block, cost in zip(descent.blocks, self.own_costs, strict=True):
                block.cost = cost
            descent.start_afresh()
        else:
            self.done, self.converged = True, self.gap <= goal
        return False

    def _conclude(self, survey: Survey) -> bool:
        """End the fit, or keep the survey's rows and put its tangent for the others' loss.

        Tells whether another survey is due instead.
        """
        pull, losses = self.source.rotated_pull(survey.sums[:, :-1]), survey.sums[:, -1].clone()
        objective = penalty(self.point, self.plan.settings.bias_penalty) + losses
        gained = self.surveyed - objective
        self._note(
            objective,
            (objective - self.bound).abs() + DOUBT * gained.abs().minimum(objective / DOUBT),
        )
        self.converged = self.gap <= self._goal
        self.done = self.converged or self.round >= MAX_ROUNDS
        if not self.converged and gained.sum() < 0:  # too few rows were kept to hold the round back
            self.point = self.anchor if self.done else self.anchor.lerp(self.point, 1 / 2)
            self.round += 1
            return not self.done
        if self.done:
            return False
        self.anchor, self.surveyed = self.point, objective
        self.rows, self.factors = survey.kept()
        descent = self.descent = self._new_descent()
        coefs = list(map(present_coef, descent.blocks, descent.residuals, strict=True))
        for block, residual, coef in zip(descent.blocks, descent.residuals, coefs, strict=True):
            block.add_pull(pull, -coef)
            block.add(losses, -block.losses(residual))
        descent.start_near(coefs)
        descent.offset, descent.constant = pull, losses
        return False

    def _note(self, objective: Tensor, gap: Tensor) -> None:
        """An output without rows has next to no objective, so the others' lend it a scale."""
        total = objective.sum().abs().clamp_min(1e-30)
        worst = (gap / (objective.abs() + FINE * total / len(gap))).max() / WORST_OUTPUT
        self.loss, self.gap = (
            float(total) / self.total_cost,
            float(worst.maximum(gap.sum() / total)),
        )

    def _svm(self, point: Tensor) -> SVM:
        raw = self.source.raw_point(point)
        return self.features.machine(raw[:, :-1], raw[:, -1].clone())

    def _shared(self) -> State:
        return {name: getattr(self, name) for name in (*self.SAVED, *self.COUNTERS)}

    def _load_shared(self, state: State) -> None:
        for name in self.SAVED:
            setattr(self, name, state[name].to(self.like, copy=True))
        for name in self.COUNTERS:
            setattr(self, name, state[name])

    def _features_state(self) -> State:
        return self.features.state_dict() | {"geometry": list(self.geometry)}

    def _load_features(self, state: State) -> None:
        self.features.load_state_dict(state)
        self.geometry = Geometry(*(values.to(self.like) for values in state["geometry"]))
