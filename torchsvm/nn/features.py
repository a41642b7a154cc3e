"""Feature maps ``phi`` whose dot product approximates a kernel: ``phi(x).phi(z) ~ k(x, z)``."""

import math

import torch
from torch import Tensor, nn

from torchsvm.devices import in_float64
from torchsvm.nn.kernels import Device, Gamma, GammaKernel, RBFKernel, traits_of
from torchsvm.nn.moments import RunningMoments, discount_drift
from torchsvm.precision import at_least_float32, without_autocast

LANDMARK_STEP = 0.2  # of the way to its rows' mean; a full k-means step would outrun the weights
# A kernel's features have unit length, far shorter than a hidden layer's. These gains let a head
# on a map that follows a backbone keep up at that backbone's learning rate.
FOURIER_GAIN = 2.0
NYSTROM_GAIN = 8.0


class FeatureMap(nn.Module):
    """Maps ``(..., in_features)`` to ``(..., out_features)``, working in float32 at least."""

    follows_gamma: Tensor
    head_gain = 1.0  # what `SVMHead` multiplies the features by, unless told otherwise

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel: nn.Module | None,
        gamma: Gamma | None,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        if min(in_features, out_features) < 1:
            raise ValueError(f"feature counts must be positive, got {in_features}, {out_features}")
        if kernel is None:
            kernel = RBFKernel("scale" if gamma is None else gamma, device=device, dtype=dtype)
        elif not isinstance(kernel, nn.Module):
            raise TypeError(f"kernel must be a module such as RBFKernel(), got {kernel!r}")
        elif gamma is not None:
            raise ValueError("give gamma to the kernel, or give gamma and no kernel")
        self.in_features, self.out_features = in_features, out_features
        self.kernel = kernel.to(device=device, dtype=dtype)
        self.moments = RunningMoments(in_features, device, dtype)
        self.register_buffer("follows_gamma", torch.tensor(False, device=device))

    def forward(self, x: Tensor) -> Tensor:
        check_width(x, self.in_features)
        with without_autocast(x.device):
            rows = at_least_float32(x).reshape(-1, self.in_features)
            if not self.is_static() and self.moments.wants(rows):
                follows = self.track(rows.detach())
                rows = discount_drift(rows, *follows) if self.training else rows
            features = self.transform(rows)
        return features.reshape(*x.shape[:-1], self.out_features).to(self.moments.mean.dtype)

    def transform(self, rows: Tensor) -> Tensor:
        """The features of ``(n, in_features)`` rows. Changes no state."""
        raise NotImplementedError

    def track(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Follow these rows' distribution; say whether each step undoes its shift and its scale."""
        raise NotImplementedError

    def is_static(self) -> bool:
        """True if the arguments alone show that no batch can change the map."""
        return getattr(self.kernel, "rule", None) is None

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"

    def _gamma_is_open(self) -> Tensor:
        """Whether gamma is this map's to set. Tensors decide, so that a loaded state does."""
        if not isinstance(self.kernel, GammaKernel):
            return self.follows_gamma
        return self.follows_gamma | ~self.kernel.is_set

    def _gamma_tracks_scale(self) -> Tensor:
        if not (isinstance(self.kernel, GammaKernel) and self.kernel.rule == "scale"):
            return torch.zeros_like(self.follows_gamma)
        return self.follows_gamma & self.moments.rules(self.kernel)

    def _follow_gamma(self, when: Tensor) -> None:
        if isinstance(self.kernel, GammaKernel) and self.kernel.rule is not None:
            when = when & self._gamma_is_open()
            self.follows_gamma.logical_or_(when)
            self.moments.set_gamma(self.kernel, when)


class RandomFourierFeatures(FeatureMap):
    """``sqrt(2 / D) cos(W x + b)``, with the rows of ``W`` drawn from the kernel's spectrum.

    The error in the kernel falls as ``1 / sqrt(D)``. With a gamma that is a number or already set,
    the map is static. With a rule, it centres and scales itself by the training batches.

    Args:
        in_features: Width of the input.
        out_features: ``D``, the number of features.
        kernel: An `RBFKernel` (the default) or a `LaplacianKernel`.
        gamma: Shorthand for ``kernel=RBFKernel(gamma)``.
        orthogonal: Make each block of ``in_features`` frequencies orthogonal, which lowers the
            error. The default does so for RBF; the Laplacian's spectrum does not allow it.
        seed: Draw from this seed and leave torch's global generator alone.
    """

    kernel: GammaKernel
    frequencies: Tensor
    phase: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel: nn.Module | None = None,
        *,
        gamma: Gamma | None = None,
        orthogonal: bool | None = None,
        seed: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, kernel, gamma, device, dtype)
        generator = _generator(seed)
        frequencies = torch.empty(out_features, in_features, device="cpu")
        if (spectrum := traits_of(self.kernel).spectrum) == "cauchy":
            if orthogonal:
                raise ValueError("orthogonal sampling needs an RBF kernel, got a Laplacian one")
            limit = torch.finfo(torch.float16).max  # the tails are long enough to overflow it
            frequencies.cauchy_(generator=generator).clamp_(-limit, limit)
        elif spectrum == "normal":
            frequencies.normal_(generator=generator)
            if orthogonal is None or orthogonal:
                _orthogonalise_blocks(frequencies)
        else:
            raise TypeError(
                f"Fourier features need an RBFKernel or a LaplacianKernel, got "
                f"{type(self.kernel).__name__}; NystromFeatures takes any kernel"
            )
        phase = torch.rand(out_features, generator=generator, device="cpu") * (2 * math.pi)
        self.register_buffer("frequencies", frequencies.to(self.moments.mean))
        self.register_buffer("phase", phase.to(self.moments.mean))
        if not self.is_static() and (self.phase.is_meta or not self.kernel.is_set):
            self.head_gain = FOURIER_GAIN

    def projection(self) -> tuple[Tensor, Tensor]:
        """``weight`` and ``phase`` with ``self(x) = sqrt(2 / D) cos(x @ weight.T + phase)``."""
        weight = self.frequencies * self._bandwidth()
        return weight, self.phase - weight @ self.moments.mean

    def transform(self, rows: Tensor) -> Tensor:
        scaled = (rows - self.moments.mean) * self._bandwidth()
        frequencies, phase = self.frequencies.to(scaled.dtype), self.phase.to(scaled.dtype)
        angles = nn.functional.linear(scaled, frequencies, phase)
        return angles.cos() * math.sqrt(2 / self.out_features)

    def track(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        self._follow_gamma(self.moments.update(rows, self._gamma_is_open()))
        return self.follows_gamma.clone(), self._gamma_tracks_scale()

    def _bandwidth(self) -> Tensor:
        gamma = at_least_float32(self.kernel.log_gamma).exp()
        return gamma if traits_of(self.kernel).spectrum == "cauchy" else (2 * gamma).sqrt()


class NystromFeatures(FeatureMap):
    """``k(x, landmarks) @ whitening``, where ``whitening = k(landmarks, landmarks)^(-1/2)``.

    Exact on the landmarks. For an indefinite kernel the root is that of the absolute eigenvalues:
    the features span the same functions, but their dot product is positive definite.

    Args:
        in_features: Width of the input.
        out_features: Number of landmarks. Whitening costs its cube.
        kernel: Any module that gives a Gram matrix; `RBFKernel` by default.
        gamma: Shorthand for ``kernel=RBFKernel(gamma)``.
        landmarks: ``(out_features, in_features)`` points, used unchanged; a gamma rule is applied
            to them once. Without them, landmarks come from the batches and follow their drift.
        refresh_every: Training steps between k-means steps, which renew the whitening.
        seed: Draw from this seed and leave torch's global generator alone.
    """

    landmarks: Tensor
    whitening: Tensor
    follows_landmarks: Tensor
    anchor_mean: Tensor
    anchor_variance: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel: nn.Module | None = None,
        *,
        gamma: Gamma | None = None,
        landmarks: Tensor | None = None,
        refresh_every: int = 32,
        seed: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if landmarks is not None:
            landmarks = _checked_landmarks(landmarks, (out_features, in_features))
            device = landmarks.device if device is None else device
            dtype = landmarks.dtype if dtype is None and landmarks.is_floating_point() else dtype
        if refresh_every < 1:
            raise ValueError(f"refresh_every must be at least 1, got {refresh_every!r}")
        super().__init__(in_features, out_features, kernel, gamma, device, dtype)
        self.refresh_every = refresh_every
        self.has_own_landmarks = landmarks is None
        like = self.moments.mean
        if landmarks is None:
            self.head_gain = NYSTROM_GAIN
            generator = _generator(seed)
            landmarks = torch.randn(out_features, in_features, generator=generator, device="cpu")
        elif isinstance(self.kernel, GammaKernel):
            self.kernel.adapt(in_features, in_float64(landmarks).var(correction=0))
        self.register_buffer("landmarks", landmarks.to(like, copy=True))
        self.register_buffer("whitening", inverse_root(self._landmark_gram()).to(like))
        self.register_buffer("follows_landmarks", like.new_tensor(self.has_own_landmarks).bool())
        # The moments at which the landmarks were last placed.
        self.register_buffer("anchor_mean", self.moments.mean.clone())
        self.register_buffer("anchor_variance", self.moments.variance.clone())

    def transform(self, rows: Tensor) -> Tensor:
        # A refresh must not overwrite what an earlier call saved for its backward pass.
        copy = self.training and not self.is_static()
        gram = self.kernel(rows, self.landmarks.to(rows.dtype, copy=copy))
        return gram @ self.whitening.to(rows.dtype, copy=copy)

    def is_static(self) -> bool:
        learns_kernel = any(parameter.requires_grad for parameter in self.kernel.parameters())
        return not (self.has_own_landmarks or learns_kernel)

    @torch.no_grad()
    def track(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        counted = self.moments.update(rows, torch.ones_like(self.follows_landmarks))
        steps = self.moments.steps
        # Features move fastest at the start, so steps 1, 2, 4, ... refresh as well.
        due = counted & ((steps % self.refresh_every == 0) | (steps & (steps - 1) == 0))
        # Where gamma scales with the landmarks, the whitening still fits them after they have moved
        # with the data. Other kernels must wait for a refresh.
        moves = due | (counted & self._gamma_tracks_scale())
        self._follow_gamma(moves)
        self._carry_landmarks(moves & self.follows_landmarks)
        if torch.compiler.is_compiling() or due.is_meta or due:
            self._refresh(rows, due)
        keeps_up = self.follows_landmarks & self._gamma_tracks_scale()
        return keeps_up, keeps_up

    def _carry_landmarks(self, when: Tensor) -> None:
        """Shift and scale the landmarks with the data, which keeps the learned weights' meaning."""
        growth = (at_least_float32(self.moments.variance) / self.anchor_variance).sqrt()
        carried = self.moments.mean + (at_least_float32(self.landmarks) - self.anchor_mean) * growth
        self.landmarks.copy_(carried.where(when, self.landmarks))
        self.anchor_mean.copy_(self.moments.mean.where(when, self.anchor_mean))
        self.anchor_variance.copy_(self.moments.variance.where(when, self.anchor_variance))

    def _refresh(self, rows: Tensor, due: Tensor) -> None:
        """Changes nothing unless ``due``, since a compiled graph cannot skip the call."""
        move = due & self.follows_landmarks
        self.landmarks.copy_(torch.where(move, self._nudged_landmarks(rows), self.landmarks))
        gram = self._landmark_gram()
        if torch.compiler.is_compiling():
            kept = self.whitening.to(gram.dtype, copy=True)
            root = torch.cond(due, inverse_root, lambda _: kept.clone(), (gram,))
        else:
            root = inverse_root(gram)
        self.whitening.copy_(root)

    def _nudged_landmarks(self, rows: Tensor) -> Tensor:
        """The landmarks after a k-means step, small enough to keep the learned weights' meaning."""
        offsets = self.landmarks.to(rows.dtype) - self.moments.mean
        rows = rows - self.moments.mean
        nearest = (offsets.square().sum(1) - 2 * rows @ offsets.T).argmin(1)
        pull = torch.zeros_like(offsets).index_add(0, nearest, rows - offsets[nearest])
        hits = torch.zeros_like(offsets[:, :1]).index_add(0, nearest, torch.ones_like(rows[:, :1]))
        nudged = offsets + LANDMARK_STEP * pull / hits.clamp_min(1)
        first = _spread_over(rows, offsets)
        return self.moments.mean + torch.where(self.moments.steps <= 1, first, nudged)

    def _landmark_gram(self) -> Tensor:
        landmarks = at_least_float32(self.landmarks)
        return self.kernel(landmarks, landmarks).detach()


def check_width(x: Tensor, in_features: int) -> None:
    if x.shape[-1:] != (in_features,):
        raise ValueError(f"expected input of shape (..., {in_features}), got {tuple(x.shape)}")


def _generator(seed: int | None) -> torch.Generator | None:
    """Draws are made on the CPU, so that a seed gives one map on every device."""
    return None if seed is None else torch.Generator().manual_seed(seed)


def _orthogonalise_blocks(gaussian: Tensor) -> None:
    """Turn each block's rows orthogonal. They keep their lengths, so each stays Gaussian."""
    for block in gaussian.split(gaussian.shape[1]):
        directions, triangle = torch.linalg.qr(block.T)
        block.copy_((directions * triangle.diagonal().sign()).T * block.norm(dim=1, keepdim=True))


def _checked_landmarks(landmarks: Tensor, shape: tuple[int, int]) -> Tensor:
    landmarks = torch.as_tensor(landmarks).detach()
    if landmarks.shape != shape:
        raise ValueError(f"landmarks must have shape {shape}, got {tuple(landmarks.shape)}")
    if not landmarks.is_meta and not landmarks.isfinite().all():
        raise ValueError("landmarks contain NaN or infinite values")
    return landmarks


def _spread_over(rows: Tensor, noise: Tensor) -> Tensor:
    """As many points as ``noise`` has: the rows, then distinct points between pairs of them."""
    index = torch.arange(noise.shape[0], device=rows.device)
    lap = index // rows.shape[0]
    start, end = rows[index % rows.shape[0]], rows[(index + lap) % rows.shape[0]]
    return start + (lap > 0)[:, None] * (0.3 * (end - start) + 0.1 * noise)


def inverse_root(gram: Tensor) -> Tensor:
    """The symmetric root, which moves smoothly with the landmarks where eigenvectors would jump.

    Eigenvalues lost in rounding are raised, not dropped, so the result is invertible.
    """
    values, vectors = torch.linalg.eigh(in_float64(gram))
    values = values.abs()
    floor = (values.amax() * torch.finfo(gram.dtype).eps).clamp_min(1e-12)
    return ((vectors * values.maximum(floor).rsqrt()) @ vectors.T).to(gram.dtype).to(gram.device)
