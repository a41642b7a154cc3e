"""Matrix products without autograd. Most time is spent here, so routines are chosen here."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from torchsvm.precision import without_autocast

if TYPE_CHECKING:
    from scipy.sparse import csr_array

type Rows = Tensor | csr_array  # sparse rows stay on the host, as SciPy holds them

ONEDNN_MIN_WORK = 1 << 21  # multiply-adds; below this its call overhead outweighs its speed
ONEDNN_COMPILE_WORK = 1 << 24  # repays compiling for a shape that may never come again
# oneDNN compiles once for each shape. The solvers round their batches and their long runs of rows
# to multiples of these, so such shapes come again.
ROUND_ROWS, ROUND_OUTPUTS = 32, 512
THIN = 8  # with fewer rows, a product costs what calling it and reading the other matrix cost
LEAF = 64  # rows; halving a smaller matrix gives products too small to repay their calls
CACHE_LINE = 64  # bytes; torch aligns its own tensors to it
HUGE_PAGES_FROM = 1 << 22  # bytes; NumPy asks for huge pages only from this size on
LARGE_BLOCK = 31 << 20  # bytes; glibc adapts only to freed blocks of under 32 MiB
SPARSE_SLOWDOWN = 1500  # the cost of a sparse multiply-add, in dense ones
MANY_ENTRIES = 1 << 16  # from here, a CSR tensor times a vector repays making it: thrice the speed
FEW_SPARSE_ROWS = 4  # filling these in is quicker than finding which features are common


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """No autograd, autocast or TF32 in here: kernel sums cancel too heavily for short floats."""
    flags = torch.backends.cuda.matmul
    before = flags.fp32_precision if device.type == "cuda" else None
    with torch.no_grad(), without_autocast(device):
        try:
            if before == "tf32":
                flags.fp32_precision = "ieee"
            yield
        finally:
            if before == "tf32":  # if it was inherited, it must go on following its parent
                flags.fp32_precision = "none"
                if flags.fp32_precision != before:
                    flags.fp32_precision = before


def keep_tiles_in_the_heap() -> None:
    """glibc hands freed blocks back to the system, to be page-faulted in again for the next tile,
    until it has once seen a large block freed. This shows it one; no page of it is touched.
    """
    torch.empty(LARGE_BLOCK, dtype=torch.uint8, device="cpu")


def large_empty(*shape: int, like: Tensor) -> Tensor:
    """As `Tensor.new_empty`. NumPy asks Linux for huge pages, which fill several times faster."""
    size = math.prod(shape) * like.element_size()
    if size < HUGE_PAGES_FROM or not like.is_cpu:
        return like.new_empty(shape)
    raw = np.empty(size + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE  # MKL's rounding depends on the alignment
    return torch.from_numpy(raw[start : start + size]).view(like.dtype).view(shape)


def product(a: Tensor, b: Tensor, clamp: tuple[float, float] | None = None) -> Tensor:
    """``a @ b.mT`` for two matrices or two stacks of them, clamped if asked.

    >>> product(torch.ones(1, 3), torch.ones(2, 3), clamp=(0.0, 2.0))
    tensor([[2., 2.]])
    """
    if _suits_onednn(a, b):
        # Two to three times MKL's speed on AMD, and the clamp comes free.
        fused = ("none", []) if clamp is None else ("hardtanh", list(clamp))
        weight = b.reshape(b.shape[-2:])
        weight = weight if weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(a, weight, None, *fused, "")
    result = a @ b.mT
    return result if clamp is None else result.clamp_(*clamp)


def affine(x: Tensor, matrix: Tensor, offset: Tensor) -> Tensor:
    """``x @ matrix + offset`` for stacks. Few rows take a single call, for use in tight loops."""
    if x.shape[1] < THIN:
        return torch.baddbmm(offset, x, matrix)
    return product(x, matrix.mT).add_(offset)


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    work = a.numel() * b.shape[-2]
    is_round = a.shape[-2] % ROUND_ROWS == 0 or (
        a.shape[-2] < ROUND_ROWS and b.shape[-2] % ROUND_OUTPUTS == 0
    )
    return (
        max(work, THIN * b.numel()) >= ONEDNN_MIN_WORK
        and (is_round or work >= ONEDNN_COMPILE_WORK)
        and a.is_cpu
        and a.dtype == torch.float32
        and (b.ndim == 2 or len(b) == 1)
        and b.shape[-2] >= THIN
        and (b.stride(-1) == 1 or a.shape[-2] >= THIN)
        and _has_onednn()
    )


def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies it, rather than converting it first."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and _has_onednn() and torch.cpu._is_avx512_bf16_supported()


def has_integer_product(device: torch.device) -> bool:
    """Whether `integer_product` is fast and exact. It needs oneDNN and the VNNI instructions."""
    if not (device.type == "cpu" and _has_onednn()):
        return False
    # A CPU may have them and oneDNN be told not to use them. Then its sums silently saturate.
    probe = torch.full((32, 64), 127, dtype=torch.int8, device=device)
    is_exact = (integer_product(probe, probe) == 64 * 127**2).all()
    return bool(torch.cpu._is_vnni_supported() and is_exact)


def integer_product(a: Tensor, b: Tensor) -> Tensor:
    """The exact int32 ``a @ b.mT``, for two int8 matrices or two stacks of them."""
    if a.ndim == 2:
        return torch._int_mm(a, b.T)
    dots = a.new_empty(*a.shape[:2], b.shape[1], dtype=torch.int32)
    for left, right, out in zip(a, b, dots, strict=True):
        torch._int_mm(left, right.T, out=out)
    return dots


class PackedIntegers:
    """An int8 matrix laid out once, for products that come scaled and in floats in a single pass.

    Only where `has_integer_product`.
    """

    def __init__(self, matrix: Tensor) -> None:
        self.packed = torch.ops.onednn.qlinear_prepack(matrix.contiguous(), None)
        self.scale = matrix.new_ones(1, dtype=torch.float32)
        self.zero = matrix.new_zeros(1, dtype=torch.long)

    def product(self, a: Tensor, scale: float) -> Tensor:
        """``scale * a @ matrix.T``, for int8 `a`."""
        # Without AMX, oneDNN takes thousands of times as long for signed bytes on this side.
        left = a.view(torch.uint8) ^ 128, scale, 128
        right = self.packed, self.scale, self.zero, None
        return torch.ops.onednn.qlinear_pointwise(
            *left, *right, 1, 0, torch.float32, "none", [], ""
        )


def times(x: Rows, matrix: Tensor) -> Tensor:
    """``x @ matrix``, for dense or sparse ``x``."""
    if isinstance(x, Tensor):
        return product(x, matrix.T)
    return SparseMatrix(x.tocsr(), matrix).times(matrix)


class SparseMatrix:
    """SciPy `rows` made ready for many products, with the device and dtype of `like`."""

    def __init__(self, rows: csr_array, like: Tensor) -> None:
        self.rows, self.values = rows, tensor_like(rows.data, like)
        self.indices, self.starts = (
            torch.from_numpy(np.require(part, rows.indptr.dtype, ["C", "W"])).to(like.device)
            for part in (rows.indices, rows.indptr)
        )

    def times(self, matrix: Tensor, values: Tensor | None = None) -> Tensor:
        """``rows @ matrix``, perhaps with other `values` in the same places."""
        values = self.values if values is None else values
        if matrix.shape[1] == 1 and matrix.is_cpu and len(values) >= MANY_ENTRIES:
            rows = _csr_tensor(self.starts, self.indices, values, self.rows.shape)
            return (rows @ matrix[:, 0].contiguous())[:, None]
        return torch.nn.functional.embedding_bag(
            self.indices,
            matrix.contiguous(),
            self.starts[:-1],
            mode="sum",
            per_sample_weights=values,
        )

    @cached_property
    def transposed(self) -> SparseMatrix:
        rows = self.rows
        if self.values.is_cpu:  # moving fewer bytes is quicker
            rows = type(rows)((self.values.numpy(), rows.indices, rows.indptr), rows.shape)
        return SparseMatrix(rows.T.tocsr(), self.values)


def _csr_tensor(starts: Tensor, indices: Tensor, values: Tensor, shape: Any) -> Tensor:
    _spend_beta_warning()
    return torch.sparse_csr_tensor(starts, indices, values, shape, check_invariants=False)


@cache
def _spend_beta_warning() -> None:
    """torch warns at the first CSR tensor of a process, which is no news to our callers."""
    with warnings.catch_warnings(action="ignore"):
        torch.zeros(1, 1, device="cpu").to_sparse_csr()


def sparse_product(a: csr_array, b: csr_array, like: Tensor) -> Tensor:
    """Dense ``a @ b.T``. The few features that most rows use are multiplied as dense ones."""
    if a.shape[0] <= FEW_SPARSE_ROWS and a.shape[1] <= b.nnz:
        return tensor_like((b @ a.toarray().T).T, like)
    uses = [np.bincount(x.indices, minlength=x.shape[1]) for x in (a, b)]
    work = uses[0] * uses[1]
    common = work * SPARSE_SLOWDOWN > a.shape[0] * b.shape[0]
    rare = np.flatnonzero(~common & (work > 0))
    left, right = (dense_like(x[:, np.flatnonzero(common)], like) for x in (a, b))
    return product(left, right).add_(tensor_like((a[:, rare] @ b[:, rare].T).toarray(), like))


def tensor_like(values: Any, like: Tensor) -> Tensor:
    """An array as a tensor with the device and dtype of `like`; shared with it if they agree."""
    if isinstance(values, np.ndarray):
        values = np.require(values, requirements=["C", "W"])
    return torch.as_tensor(values, dtype=like.dtype, device=like.device)


def rows_like(x: Any, like: Tensor) -> Rows:
    """As `tensor_like`, but sparse rows stay as they are."""
    return x if hasattr(x, "indptr") else tensor_like(x, like)


def dense_like(x: Any, like: Tensor) -> Tensor:
    """As `tensor_like`, but sparse rows are accepted and filled in."""
    return tensor_like(x.toarray() if hasattr(x, "indptr") else x, like)


def host_rows(x: Any) -> Any:
    """A dense tensor as an array. Arrays and sparse rows stay as they are."""
    return x.numpy(force=True) if isinstance(x, Tensor) else x


def canonical(matrix: Any) -> csr_array:
    """Without repeated entries, and without changing the caller's matrix."""
    from scipy.sparse import csr_array

    matrix = csr_array(matrix, copy=not matrix.has_canonical_format)
    matrix.sum_duplicates()
    return matrix


def scipy_rows(tensor: Tensor) -> csr_array:
    """A sparse tensor, of any layout, as SciPy rows."""
    from scipy.sparse import csr_array

    entries = tensor.detach().cpu().to_sparse_coo().coalesce()
    return csr_array((entries.values().numpy(), entries.indices().numpy()), entries.shape)


def ascending(values: Tensor, stable: bool = False) -> Tensor:
    """The order that sorts the last axis. On a CPU, NumPy finds it several times sooner.

    >>> ascending(torch.tensor([True, False, True, False]), stable=True)
    tensor([1, 3, 0, 2])
    """
    if values.is_cpu:
        return torch.from_numpy(values.numpy(force=True).argsort(stable=stable))
    return values.argsort(dim=-1, stable=True)


def chunks(x: Rows, size: int) -> list[Rows]:
    """Consecutive runs of at most `size` rows."""
    if x.shape[-2] <= size:
        return [x]
    if isinstance(x, Tensor):
        return list(x.split(size, -2))
    return [x[start : start + size] for start in range(0, x.shape[0], size)]


def invert_factor(matrix: Tensor, root: Tensor) -> Tensor:
    """Fill `root` so that ``root @ root.mT`` inverts `matrix`. Tells which have no such root.

    This is Cholesky by halves, in matrix products. At these sizes LAPACK's own inverse is slower,
    and its threads stall a hundredfold when another program wants a core.
    """
    size = matrix.shape[1]
    if size <= LEAF or not matrix.is_cpu:
        factor, failed = torch.linalg.cholesky_ex(matrix)
        identity = torch.eye(size, dtype=matrix.dtype, device=matrix.device)
        root.copy_(torch.linalg.solve_triangular(factor, identity, upper=False).mT)
        return failed > 0
    a, b = slice(size // 2), slice(size // 2, size)
    failed = invert_factor(matrix[:, a, a], root[:, a, a])
    below = product(matrix[:, b, a], root[:, a, a].mT)
    failed |= invert_factor(matrix[:, b, b] - product(below, below), root[:, b, b])
    root[:, a, b] = product(product(root[:, a, a], below), root[:, b, b].mT).neg_()
    return failed
