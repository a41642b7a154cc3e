"""The winners of one-vs-one votes, without most of the pairs' scores.

A class that beats all its rivals has won, whatever the other pairs say. So a small model guesses
each row's class, and only the support vectors of that class's pairs are needed to prove the guess.
"""

from functools import cached_property

import torch
from torch import Tensor, nn

from torchsvm.functional.strategies import over_rivals, rival_sides
from torchsvm.linalg import product
from torchsvm.nn.svm import SVM
from torchsvm.tiles.dense import BAND, Tiles

UNPROVEN = -1
SURE_LEAD = 0.05  # of the margin; twice the rounding that a float32 model may have by default
MOST_SHARE = 0.45  # of the support vectors in a class's pairs; wrong guesses add to it
LEAST_CLASS_ROWS, LEAST_CLASS_WORK = 200, 1.5e9  # repay gathering a class's vectors; multiply-adds
RETRIED_CLASS_ROWS = 16  # fewer wrong guesses are scored in full sooner than tried again
MOST_LANDMARKS, VECTORS_PER_LANDMARK = 512, 16  # of the guess, which is then mostly right
EXAMPLES_PER_LANDMARK, RIDGE = 8, 1e-5


class Winners:
    """For a model whose support vectors are sorted by class."""

    def __init__(self, model: SVM) -> None:
        self.coef, self.bias = model.coef.detach(), model.bias.detach()
        self.pairs, self.columns, self.count = model.pairs, model.pair_columns, model.num_classes
        self.sides = rival_sides(self.count, "cpu").to(self.coef)
        self.sizes = torch.tensor(model.class_sizes, device="cpu")
        self.classes = torch.repeat_interleave(self.sizes)  # of the support vectors
        self.guess_weights: Tensor | None = None

    def repays(self, tiles: Tiles, rows: Tensor) -> bool:
        if len(rows) < LEAST_CLASS_ROWS * self.count or not tiles.traits.falls_with_distance:
            return False
        work = len(rows) * len(self.coef) * tiles.value_cost(rows)
        return work >= LEAST_CLASS_WORK * self.count and self._share <= MOST_SHARE

    def __call__(self, tiles: Tiles, centres: Tensor, rows: Tensor) -> Tensor:
        """Each embedded row's class, or `UNPROVEN`."""
        guesses = self._guesses(tiles, centres, rows)
        winners = torch.full_like(guesses, UNPROVEN)
        left = torch.arange(len(rows), device="cpu")
        while True:
            for guess, some in enumerate(_grouped(left, guesses[left], self.count)):
                if len(some):
                    lead, rival = self._leads(guess, tiles, centres, rows[some]).min(0)
                    winners[some[lead > SURE_LEAD]] = guess
                    guesses[some] = rival + (rival >= guess)
            tried, left = len(left), left[winners[left] == UNPROVEN]
            if len(left) > tried / 2 or len(left) < RETRIED_CLASS_ROWS * self.count:
                return winners

    def are_close(self, scores: Tensor) -> Tensor:
        """Which rows of pair scores have no class that surely beats all its rivals."""
        least = over_rivals(scores, self.pairs, self.count, lambda leads: leads.amin(1))
        return least.amax(0) <= SURE_LEAD

    def _leads(self, own: int, tiles: Tiles, centres: Tensor, rows: Tensor) -> Tensor:
        """``(rivals, rows)``: by how much the class `own` beats each."""
        is_own, is_later = self.classes == own, (self.classes > own).long()
        against = self.coef.gather(1, (own - 1 + is_later).clamp(0, self.count - 2)[:, None])[:, 0]
        vectors = ((against != 0) | is_own).nonzero()[:, 0]
        coef = self.coef.new_zeros(len(vectors), self.count - 1)
        rivals = (self.classes - is_later)[vectors].clamp_max(self.count - 2)
        coef.scatter_(1, rivals[:, None], against[vectors, None])
        coef[is_own[vectors]] = self.coef[is_own]
        scores = self.bias[self.columns[own], None]
        for weights, band in zip(coef.split(BAND), vectors.split(BAND), strict=True):
            scores = scores + tiles.expand(
                weights.T.contiguous(), centres.index_select(0, band), rows
            )
        return scores * self.sides[own, :, None]

    def _guesses(self, tiles: Tiles, centres: Tensor, rows: Tensor) -> Tensor:
        """By a least-squares fit of some support vectors' classes."""
        step = max(VECTORS_PER_LANDMARK, -(-len(centres) // MOST_LANDMARKS))
        landmarks = centres[::step].contiguous()
        if self.guess_weights is None:
            some = slice(None, None, step // EXAMPLES_PER_LANDMARK)
            values = tiles.tile(landmarks, tiles.as_centres(centres[some]))
            wanted = nn.functional.one_hot(self.classes[some], self.count).to(values)
            moments = product(values, values)
            moments.diagonal().add_(RIDGE * moments.diagonal().mean())
            self.guess_weights = torch.linalg.solve_ex(moments, values @ wanted).result.T
        return tiles.expand(self.guess_weights, landmarks, rows).argmax(0)

    @cached_property
    def _share(self) -> float:
        """Of the support vectors, in the pairs of a typical one's class."""
        vectors, slots = self.coef.nonzero().T
        rivals = slots + (slots >= self.classes[vectors])
        needed = self.sizes + rivals.bincount(minlength=self.count)
        return float(needed @ self.sizes) / len(self.coef) ** 2


def _grouped(values: Tensor, groups: Tensor, count: int) -> tuple[Tensor, ...]:
    return values[groups.argsort()].split(groups.bincount(minlength=count).tolist())
