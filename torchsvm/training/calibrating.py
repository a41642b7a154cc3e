"""Finds scores of rows that a model was not trained on: the solver's own, or those of trials."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsvm.data import ArrayDataset, Batch, Dataset
from torchsvm.data.sampling import fold_numbers, group_folds, standing_for, stratified_sample
from torchsvm.model.fitted import CALIBRATION_ROWS, CALIBRATION_SCORES, Model
from torchsvm.solvers import Solver
from torchsvm.strata import strata_of
from torchsvm.tasks.unseen import Unseen

KEPT_VALUES = 1 << 17  # of the solver's own scores; more would show in the time of a fit
SCORED_ROWS = 768  # for all their outputs, which costs a prediction
LEAST_SCORED_ROWS = 256  # with so many outputs that it affords fewer, they would tell little
HELD_SCORES = 1 << 22  # at a time; scoring makes several copies
SCORED_MODEL_BYTES = 1 << 24  # preparing a larger model for that would show in time and memory
TRIAL_BYTES = 1 << 28  # a trial's rows are held in memory
ALIGNED_ROWS = 2048  # they fix a median and a deviation within a few percent


class Effort(NamedTuple):
    """Trials stop after holding out `rows` in all, and `stratum_rows` of a typical stratum."""

    folds: int
    rows: int
    stratum_rows: int


BRIEF = Effort(4, 1000, 30)  # large data takes one trial, on three quarters of the rows
THOROUGH = Effort(5, CALIBRATION_ROWS, 1000)  # five folds, as in LIBSVM


def own_scores(model: Model, solver: Solver, data: Dataset) -> Unseen | None:
    """Those that the solver can tell without further training."""
    if (values := solver.unseen_scores()) is None:
        return None
    size = max(KEPT_VALUES // values.shape[1], 4 * data.num_strata)
    rng = np.random.default_rng(0)
    rows = stratified_sample(data, size, rng)
    weight = np.ones(len(rows)) if data.weight is None else data.weight[rows]
    unseen = Unseen(
        values.numpy(force=True)[rows], data.targets_of(rows), weight, data.total_weights
    )
    model_bytes = data.nbytes * len(model.svm.coef) / len(data) * (model.svm.basis is not None)
    size = min(SCORED_ROWS, KEPT_VALUES * 8 // model.task.outputs)
    is_costly = model_bytes > SCORED_MODEL_BYTES or size < LEAST_SCORED_ROWS
    if model.task.slots == model.task.outputs or is_costly:
        return unseen
    strata = np.where(np.isnan(unseen.values).any(1), -1, unseen.y)
    scored = stratified_sample(ArrayDataset(unseen.values, strata, data.num_strata), size, rng)
    return replace(unseen, scores=model.scores(data.take(rows[scored]).x), scored=scored)


def sample_scores(model: Model, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Of some of its own training rows, with their weights."""
    rows = stratified_sample(data, CALIBRATION_ROWS, np.random.default_rng(0))
    parts = np.array_split(rows, 1 + len(rows) * data.nbytes // len(data) // SCORED_MODEL_BYTES)
    scores = np.concatenate([model.scores(data.take(part).x).numpy(force=True) for part in parts])
    return scores, np.ones(len(rows)) if data.weight is None else data.weight[rows]


def held_out_scores(model: Model, solver: Solver, data: Dataset) -> Unseen | None:
    """Those of the rows that the solver has set aside."""
    if (held := solver.held_out()) is None or not len(held[1].y):
        return None
    twin, rows = Model(model.task, held[0]), ArrayDataset(held[1].x, held[1].y, data.num_strata)
    rng, size = np.random.default_rng(0), max(1, HELD_SCORES // model.task.outputs)
    wanted = max(KEPT_VALUES // model.task.slots, min(4 * rows.num_strata, BRIEF.rows))
    picked = stratified_sample(rows, wanted, rng)
    rng.shuffle(picked)
    x, y, weight = (np.ones(len(picked)) if part is None else part[picked] for part in held[1])
    runs = (slice(first, first + size) for first in range(0, len(y), size))
    parts = (twin.unseen(twin.scores(x[run]), y[run], weight[run]) for run in runs)
    first = next(parts)  # only its rows keep the scores of all outputs
    values = np.concatenate([first.values, *(part.values for part in parts)])
    scores = first.scores if size >= LEAST_SCORED_ROWS else None
    return Unseen(values, y, weight, data.total_weights, scores, slice(len(first.y)))


def trial_scores(model: Model, solver: Solver, data: Dataset, effort: Effort) -> Unseen:
    """The scores that models like `model` give rows that were held out from them."""
    none = model.svm.bias.detach()[None][:0], data.targets_of(np.zeros(0, int)), np.zeros(0)
    scores, y, weight = zip(none, *_trials(model, solver, data, effort), strict=True)
    return model.unseen(
        torch.cat(scores), np.concatenate(y), np.concatenate(weight), data.total_weights
    )


def _trials(
    model: Model, solver: Solver, data: Dataset, effort: Effort
) -> Iterator[tuple[Tensor, np.ndarray, np.ndarray]]:
    """Each fold's scores, targets and weights."""
    if effort == BRIEF and (early := solver.early_trial()):
        svm, held_rows = early
        x, y, weight = data.take(held_rows)
        common = data.take(
            np.setdiff1d(np.arange(0, len(data), 1 + len(data) // ALIGNED_ROWS), held_rows)
        ).x
        scores = _aligned(Model(model.task, svm), model, common, x)
        yield scores, y, np.ones(len(y)) if weight is None else weight
        return
    rng, strata, totals = (
        np.random.default_rng(solver.plan.settings.seed),
        data.num_strata,
        data.total_weights,
    )
    size = min(solver.trial_rows, TRIAL_BYTES * len(data) // max(data.nbytes, 1))
    y = data.targets_of(sample := stratified_sample(data, size, rng))
    weight, own = np.ones(len(y)) if data.weight is None else data.weight[sample], strata_of(y)
    if data.groups is None:
        fold_of = fold_numbers(np.where(weight > 0, own, strata), effort.folds, rng)
    else:
        fold_of = group_folds(data.groups[sample], effort.folds, solver.plan.settings.seed)
    fold_of[weight == 0] = -1
    held_counts = np.zeros(strata, int)
    for fold in np.unique(fold_of[fold_of >= 0]):
        kept = np.flatnonzero(fold_of != fold)
        rows = standing_for(data, Batch(data.take(sample[kept]).x, y[kept], weight[kept]))
        trial = Model(model.task, solver.trial(rows))
        held = np.flatnonzero(fold_of == fold)
        size = min(CALIBRATION_SCORES // model.task.outputs, CALIBRATION_ROWS)
        picked = held[stratified_sample(ArrayDataset(held[:, None], own[held], strata), size, rng)]
        common = rows.x[:: 1 + len(rows) // ALIGNED_ROWS]
        del rows  # before the next fold's are read
        yield _aligned(trial, model, common, data.take(sample[picked]).x), y[picked], weight[picked]
        held_counts += np.bincount(own[picked], minlength=strata)
        typical = np.quantile(held_counts[totals > 0], 0.5, method="lower")
        if held_counts.sum() >= effort.rows and typical >= effort.stratum_rows:
            return


def _aligned(trial: Model, model: Model, common: Any, held: Any) -> Tensor:
    """The trial's scores for `held`, on the model's scale as rows that both trained on show it."""
    ours, theirs = model.scores(common), trial.scores(common)
    centres = [scores.median(0).values for scores in (ours, theirs)]
    sizes = [(s - c).abs().mean(0) for s, c in zip((ours, theirs), centres, strict=True)]
    return (trial.scores(held) - centres[1]) * (sizes[0] / (sizes[1] + 1e-30)) + centres[0]
