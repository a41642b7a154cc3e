"""The hinge loss as a module that is called like `nn.CrossEntropyLoss`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchsvm.functional.batch_loss import Reduction, check_options, hinge_loss, resolve_strategy
from torchsvm.functional.strategies import Strategy
from torchsvm.nn.score_tags import read_tags


class HingeLoss(nn.Module):
    """By default the smoothed Crammer-Singer hinge of `smooth_hinge_losses`.

    That trains under a recipe tuned for cross-entropy. Naming a strategy gives its textbook loss,
    `hinge_losses`.

    Scores are ``(C,)``, ``(N, C)`` or ``(N, C, ...)``. The target holds class indices, or class
    probabilities shaped like the scores, which give the expected loss. Multi-hot targets need
    `MultilabelHingeLoss`. The result is float32 at least.

    Args:
        weight: A weight for each class.
        ignore_index: Rows with this label do not count.
        reduction: ``"mean"`` divides by the total weight of the rows, and gives 0 if there is none.
        label_smoothing: The share of each target to spread over all classes.
        strategy: ``"ova"``, ``"ovo"``, ``"crammer_singer"`` or ``"weston_watkins"``.
        squared: Square each violation. With no strategy, this is Tang's one-vs-all L2-SVM.
        margin: The lead at which a row stops counting: 8 by default, 1 in the textbook losses.

    >>> HingeLoss(squared=True)(torch.tensor([[0.5, -2.0]]), torch.tensor([0]))
    tensor(0.2500)
    """

    weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | Sequence[float] | None = None,
        *,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        strategy: Strategy | None = None,
        squared: bool = False,
        margin: float | None = None,
    ) -> None:
        super().__init__()
        check_options(reduction, label_smoothing, strategy, margin)
        if weight is not None:
            weight = torch.as_tensor(weight)
            if not weight.is_meta and not (weight.isfinite() & (weight >= 0)).all():
                raise ValueError(f"class weights must be finite and not negative, got {weight}")
        self.register_buffer("weight", weight)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.strategy = resolve_strategy(strategy, squared)
        self.squared = squared
        self.margin = margin

    def forward(self, input: Tensor, target: Tensor, sample_weight: Tensor | None = None) -> Tensor:
        """``sample_weight`` has an entry for each row; a weight of 3 counts as three copies."""
        return hinge_loss(
            self._trainable_scores(input),
            target,
            self.weight,
            sample_weight=sample_weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            strategy=self.strategy,
            squared=self.squared,
            margin=self.margin,
        )

    def extra_repr(self) -> str:
        return f"strategy={self.strategy!r}, squared={self.squared}" if self.strategy else ""

    def _trainable_scores(self, scores: Tensor) -> Tensor:
        """Check the tags that `SVMHead` puts on its result, and swap votes for pair scores."""
        wanted, pair_scores = read_tags(scores)
        if wanted is not None and wanted != (self.strategy or "crammer_singer"):
            raise ValueError(
                f"the head has strategy={wanted!r} but the loss has strategy={self.strategy!r}; "
                f"use HingeLoss(strategy={wanted!r})"
            )
        if self.strategy != "ovo":
            return scores
        if pair_scores is None:
            raise ValueError(
                "one-vs-one needs the unchanged output of SVMHead(strategy='ovo'), but these "
                "were indexed, pooled or copied, or come from another layer; pool before the head, "
                "or give head.column_scores(x) to functional.hinge_loss(strategy='ovo')"
            )
        return pair_scores.movedim(-1, min(1, pair_scores.ndim - 1))
