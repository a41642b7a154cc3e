"""The SVM as the last layer of a network."""

import math

import torch
from torch import Tensor, nn

from torchsvm.functional.row_losses import check_strategy
from torchsvm.functional.strategies import Strategy, Ties, class_pairs, vote
from torchsvm.nn.features import FeatureMap, check_width
from torchsvm.nn.kernels import Device
from torchsvm.nn.score_tags import add_tags
from torchsvm.precision import at_least_float32

# Pairs grow with the square of the classes: 4,000 classes of 512 features would take 15 GiB.
MAX_PAIR_BYTES = 2**30
# Of the first weights over a kernel's features. Those have unit length however many they are, so
# unlike `nn.Linear`'s, this bound must not shrink with the width.
KERNEL_WEIGHT_BOUND = 0.1


class SVMHead(nn.Module):
    """``gain * weight @ features(x) + bias``, from ``(..., in_features)`` to class scores.

    Args:
        in_features: Width of the input.
        num_classes: Number of classes; two classes get two scores.
        features: Any module with ``out_features``, such as `RandomFourierFeatures` or
            `NystromFeatures`. Without one the head is linear.
        strategy: Commit the head to a strategy; `HingeLoss` then refuses any other. ``"ovo"`` has
            a row of ``weight`` for each pair of classes and returns votes. The other strategies
            share one layout, so by default the loss alone decides among them.
        bias: Whether to learn a bias.
        gain: A fixed factor on the features, which sets how fast ``weight`` learns. The default is
            1, except over a feature map that sets itself up from the batches.
        max_pair_bytes: Refuse a one-vs-one ``weight`` larger than this.

    >>> SVMHead(8, 4, strategy="ovo")(torch.zeros(5, 8)).shape
    torch.Size([5, 4])
    """

    pairs: Tensor
    gain: Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        features: nn.Module | None = None,
        strategy: Strategy | None = None,
        bias: bool = True,
        gain: float | None = None,
        max_pair_bytes: float = MAX_PAIR_BYTES,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if num_classes < 2:
            raise ValueError(f"an SVM needs at least two classes, got num_classes={num_classes}")
        if strategy is not None:
            check_strategy(strategy)
        if gain is not None and not 0 < gain < math.inf:
            raise ValueError(f"gain must be positive, got {gain!r}")
        self.in_features, self.num_classes, self.strategy = in_features, num_classes, strategy
        width = _output_width(features, in_features)
        if isinstance(features, FeatureMap):
            device = features.moments.mean.device if device is None else device
            dtype = dtype or features.moments.mean.dtype
        outputs = num_classes
        if strategy == "ovo":
            outputs = _count_pairs(num_classes, width, dtype, max_pair_bytes)
            self.register_buffer("pairs", class_pairs(num_classes, device))
        self.features = None if features is None else features.to(device=device, dtype=dtype)
        self.weight = nn.Parameter(torch.empty(outputs, width, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty(outputs)) if bias else None
        if gain is None and features is not None:
            gain = features.head_gain if isinstance(features, FeatureMap) else 1.0
        # A linear head has no such buffer, so its state is that of nn.Linear.
        self.register_buffer("gain", None if gain is None else self.weight.new_tensor(gain))
        self.reset_parameters()

    @property
    def out_features(self) -> int:
        return self.num_classes

    def reset_parameters(self) -> None:
        """Draw the weights as `nn.Linear` does, except over a kernel's features."""
        is_kernel = isinstance(self.features, FeatureMap)
        bound = KERNEL_WEIGHT_BOUND if is_kernel else self.weight.shape[1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        pairs = self.pairs if self.strategy == "ovo" else None
        return class_scores(self.column_scores(x), self.strategy, pairs, self.num_classes)

    def column_scores(self, x: Tensor) -> Tensor:
        """One score for each row of ``weight``: pair scores for one-vs-one, else class scores."""
        check_width(x, self.in_features)
        features = x if self.features is None else self.features(x)
        return nn.functional.linear(features, self.effective_weight(), self.bias)

    def penalty(self) -> Tensor:
        """``0.5 |gain * weight|^2``, the term that widens the margin. The bias is free."""
        return 0.5 * at_least_float32(self.effective_weight()).square().sum()

    def extra_repr(self) -> str:
        strategy = "" if self.strategy is None else f", strategy={self.strategy!r}"
        return f"in_features={self.in_features}, num_classes={self.num_classes}{strategy}"

    def effective_weight(self) -> Tensor:
        """``gain * weight``, which is what multiplies the features."""
        return self.weight if self.gain is None else self.gain * self.weight


def class_scores(
    outputs: Tensor,
    strategy: Strategy | None,
    pairs: Tensor | None,
    num_classes: int,
    ties: Ties = "defeats",
) -> Tensor:
    """What `column_scores` gives as class scores, with the tags that `HingeLoss` reads."""
    if strategy != "ovo" or pairs is None:
        return add_tags(outputs, strategy, None)
    return add_tags(_untrainable(vote(outputs, pairs, num_classes, ties)), strategy, outputs)


def _output_width(features: nn.Module | None, in_features: int) -> int:
    if features is None:
        return in_features
    width = getattr(features, "out_features", None)
    if width is None:
        raise TypeError(f"features must be a module with out_features, got {features!r}")
    takes = getattr(features, "in_features", in_features)
    if takes != in_features:
        raise ValueError(f"features takes {takes} inputs, but the head is given {in_features}")
    return width


def _count_pairs(num_classes: int, width: int, dtype: torch.dtype | None, max_bytes: float) -> int:
    pairs = math.comb(num_classes, 2)
    size = pairs * width * (dtype or torch.get_default_dtype()).itemsize
    if size > max_bytes:
        raise ValueError(
            f"one-vs-one on {num_classes:,} classes needs {pairs:,} pairs x {width:,} weights, "
            f"{size / 2**30:,.2f} GiB; choose another strategy or raise max_pair_bytes"
        )
    return pairs


def _untrainable(votes: Tensor) -> Tensor:
    """Votes are steps, so a loss on them would learn next to nothing and never say so."""

    def refuse(_: Tensor) -> None:
        raise RuntimeError("one-vs-one votes cannot be trained on; use HingeLoss(strategy='ovo')")

    if torch.compiler.is_compiling():
        return votes.detach()
    if votes.requires_grad:
        votes.register_hook(refuse)
    return votes
