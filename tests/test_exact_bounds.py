"""Bringing stray coefficients back inside their bounds."""

import torch

from torchsvm import RBFKernel
from torchsvm.solvers.exact import bounds
from torchsvm.solvers.exact.pass_kernel import PassKernel
from torchsvm.solvers.exact.problems import Duals
from torchsvm.tiles.dense import dense_tiles


def test_a_margin_of_many_rows_is_never_factorised_whole(monkeypatch):
    x = torch.randn(400, 3, dtype=torch.float64)
    tiles = dense_tiles(RBFKernel(0.5), x[0] * 0)
    kernel = PassKernel(tiles, tiles.embed(x)[None])
    zeros = x.new_zeros(1, 1, len(x))
    coef = zeros + 0.5
    coef[..., 0] = 1.01
    duals = Duals(coef, zeros, zeros + 1, zeros, zeros + 1, None, False)

    sizes, invert = [], bounds.damped_inverse
    monkeypatch.setattr(bounds, "LIMIT", 64)
    monkeypatch.setattr(
        bounds, "damped_inverse", lambda gram, rho: sizes.append(gram.shape[1]) or invert(gram, rho)
    )
    rho = zeros[..., :1] + 1e-3
    first, *_, last = bounds.feasible_neighbours(duals, zeros, kernel, rho, 0 * rho)

    assert max(sizes) == 64
    assert not last.is_outside().any()
    assert last.scores.abs().max() < first.scores.abs().max() / 10
