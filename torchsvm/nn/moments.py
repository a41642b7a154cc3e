"""Where a stream of batches lies, and how widely it spreads."""

import torch
from torch import Tensor, nn

from torchsvm.nn.kernels import Device, GammaKernel
from torchsvm.precision import at_least_float32

# A young backbone's output can double in two steps. At BatchNorm's 0.1 it outruns the landmarks.
MOMENTUM = 0.3
# By this step that growth has slowed to a pace which a gamma in the optimiser's hands can match.
GAMMA_WARM_UP_STEPS = 100
LEAST_VARIANCE = 1e-12  # keeps a batch of equal rows from dividing 0 by 0


class RunningMoments(nn.Module):
    """Running mean of each feature and variance of all entries, kept as BatchNorm keeps its own.

    The first batch sets them in either mode, so a module that starts in eval mode is usable. The
    first training batch sets them afresh, and later training batches move them.
    """

    mean: Tensor
    variance: Tensor
    steps: Tensor
    is_set: Tensor

    def __init__(self, features: int, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(features, device=device, dtype=dtype))
        self.register_buffer("variance", torch.ones((), device=device, dtype=dtype))
        self.register_buffer("steps", torch.tensor(0, device=device))
        self.register_buffer("is_set", torch.tensor(False, device=device))

    def wants(self, x: Tensor) -> bool:
        """Whether to show this batch to `update`. Compiled inference never changes state."""
        if self.training:
            return x.numel() > 0
        return not (torch.compiler.is_compiling() or x.is_meta or x.numel() == 0 or self.is_set)

    @torch.no_grad()
    def update(self, rows: Tensor, enabled: Tensor) -> Tensor:
        """Take in a batch and say whether it counted. Constant or non-finite batches do not."""
        variance = (rows - rows.mean()).square().mean()
        counts = enabled & variance.isfinite() & (rows.amax() > rows.amin())
        rate = (1 / (self.steps + 1)).clamp_min(MOMENTUM)
        for running, batch in ((self.mean, rows.mean(0)), (self.variance, variance)):
            running.copy_(torch.where(counts, (1 - rate) * running + rate * batch, running))
        self.is_set.logical_or_(counts)
        if self.training:
            self.steps.add_(counts.long())
        return counts

    def rules(self, kernel: GammaKernel) -> Tensor | bool:
        """Whether the kernel's rule still applies. A learned gamma only takes its start from it."""
        return not isinstance(kernel.log_gamma, nn.Parameter) or self.steps <= GAMMA_WARM_UP_STEPS

    @torch.no_grad()
    def set_gamma(self, kernel: GammaKernel, when: Tensor) -> None:
        """Apply the kernel's rule to these moments."""
        when = when & self.rules(kernel)
        by_rule = kernel.gamma_by_rule(len(self.mean), at_least_float32(self.variance)).log()
        kernel.log_gamma.copy_(torch.where(when, by_rule, kernel.log_gamma))
        kernel.is_set.logical_or_(when)


def discount_drift(rows: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """The same rows, with BatchNorm's gradient: none towards shifting or scaling the whole batch.

    The flags say which of those moves the map undoes at every step: a backbone would repeat them
    for ever. Any other move needs its gradient, or nothing holds the batch within the map's reach.
    """
    if rows.shape[0] < 2 or not rows.requires_grad:
        return rows
    mean = rows.mean(0)
    variance = (rows - mean).square().mean()
    growth = (variance - variance.detach()) / (2 * variance.detach()).clamp_min(LEAST_VARIANCE)
    return rows - (mean - mean.detach()) * shift - (rows - mean).detach() * growth * scale
