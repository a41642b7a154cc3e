"""What a head tells the loss: its strategy and, for one-vs-one, the scores behind its votes.

The tags are attributes of the head's result, so they cross any model and no state is kept.
"""

from collections.abc import Callable

from torch import Tensor

from torchsvm.functional.strategies import Strategy


def add_tags(scores: Tensor, strategy: Strategy | None, pair_scores: Tensor | None) -> Tensor:
    if strategy is not None:
        scores.svm_strategy = strategy  # type: ignore[attr-defined]
    if pair_scores is not None:
        scores.pair_scores = pair_scores  # type: ignore[attr-defined]
    return scores


def read_tags(scores: Tensor) -> tuple[Strategy | None, Tensor | None]:
    return getattr(scores, "svm_strategy", None), getattr(scores, "pair_scores", None)


def reshape_with_tags(scores: Tensor, reshape: Callable[[Tensor], Tensor]) -> Tensor:
    strategy, pair_scores = read_tags(scores)
    pair_scores = None if pair_scores is None else reshape(pair_scores)
    return add_tags(reshape(scores), strategy, pair_scores)
