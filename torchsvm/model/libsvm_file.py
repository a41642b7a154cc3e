"""LIBSVM's model files, in and out."""

import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from torchsvm.data.schema import Schema
from torchsvm.files import blaming, write_atomically
from torchsvm.functional.strategies import class_pairs, pair_columns
from torchsvm.model.fitted import Model
from torchsvm.model.libsvm_form import LibsvmForm, to_model
from torchsvm.nn.kernel_names import describe_kernel
from torchsvm.nn.kernels import GammaKernel
from torchsvm.nn.local import LocalSVM
from torchsvm.nn.svm import KernelBasis
from torchsvm.tasks import Classification

OPENING = b"svm_type "
KERNELS = {"linear": "linear", "poly": "polynomial", "rbf": "rbf", "sigmoid": "sigmoid"}
TASKS = {"c_svc": "classification", "epsilon_svr": "regression", "one_class": "one_class"}
TASKS |= {"nu_svc": "classification", "nu_svr": "regression"}
MOST_WIDTH = 1 << 26  # as for LIBSVM's rows
DENSE_FILL = 0.1  # of the support vectors' entries, from which they are held as dense rows


def is_libsvm_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(OPENING)) == OPENING


def read_libsvm(path: Path, width: int = 0) -> Model:
    """The file does not say how many features there are, so it takes at least `width`."""
    with blaming(path):
        head, _, body = path.read_text("utf-8").partition("\nSV\n")
        header = {words[0]: words[1:] for words in map(str.split, head.splitlines()) if words}
        kernels = {theirs: ours for ours, theirs in KERNELS.items()}
        if (kernel := header["kernel_type"][0]) not in kernels:
            raise ValueError(f"a model with the kernel {kernel} does not hold its support vectors")
        if header["nr_class"] == ["1"]:
            raise ValueError("it was trained on a single class")
        coef, vectors = _support_vectors(body, int(header["nr_class"][0]) - 1, width)
        if len(coef) != int(header["total_sv"][0]):
            raise ValueError(f"it has {len(coef)} of its {header['total_sv'][0]} support vectors")
        numbers = {key: np.array(words, float) for key, words in list(header.items())[2:]}
        options: dict[str, Any] = {
            key: numbers[key].item() for key in ("gamma", "coef0") if key in numbers
        }
        options |= {"degree": int(numbers["degree"].item())} if "degree" in numbers else {}
        form = LibsvmForm(
            TASKS[header["svm_type"][0]], kernels[kernel], options, vectors, coef, -numbers["rho"]
        )
        if form.task == Classification.name:
            form.labels = numbers["label"].astype(int).tolist()
            form.sizes = numbers["nr_sv"].astype(int).tolist()
            form.sigmoids = (numbers["probA"], numbers["probB"]) if "probB" in numbers else None
        return to_model(form.in_order())


def read_for_libsvm_rows(path: Path) -> Model:
    """With a schema for LIBSVM's text, whose rows may use indices that no support vector has."""
    width = read_libsvm(path).svm.in_features
    model = read_libsvm(path, width + 1)
    extent: dict[str, Any] = {"input_width": MOST_WIDTH, "used_columns": tuple(range(width))}
    model.schema = Schema(
        model.task.labels, width + 1, is_sparse=True, task=model.task.name, **extent
    )
    return model


def _support_vectors(text: str, slots: int, width: int) -> tuple[np.ndarray, Any]:
    from sklearn.datasets import load_svmlight_file

    lines = [line.split(None, slots) for line in text.splitlines() if line.strip()]
    coef = np.array([words[:slots] for words in lines], float).reshape(-1, slots)
    rows = "".join(f"0 {''.join(words[slots:])}\n" for words in lines)
    x = sparse.csr_array(load_svmlight_file(io.BytesIO(rows.encode()), zero_based=False)[0])
    if x.shape[1] > MOST_WIDTH or not (np.isfinite(x.data).all() and np.isfinite(coef).all()):
        raise ValueError(f"its values must be finite, and its indices at most {MOST_WIDTH:,}")
    x.resize(len(lines), max(width, x.shape[1]))
    return coef, x.toarray() if x.nnz >= DENSE_FILL * math.prod(x.shape) else x


def write_libsvm(model: Model, path: Path) -> None:
    """Raises ValueError for a model that LIBSVM cannot express."""
    _check(model)
    task, svm = model.task, model.svm
    scale, shift = (values[0] for values in task.units or ([1.0], [0.0]))
    coef, bias = (values.detach().cpu().double().numpy() for values in (svm.coef, svm.bias))
    header: dict[str, Any] = {"svm_type": next(k for k, name in TASKS.items() if name == task.name)}
    if isinstance(svm.basis, KernelBasis):
        options, rows = describe_kernel(svm.basis.kernel), svm.basis.rows()
        vectors = rows if sparse.issparse(rows) else rows.numpy(force=True)
        header |= {"kernel_type": KERNELS[options.pop("name")], **options}
        if isinstance(svm.basis.kernel, GammaKernel):
            header["gamma"] = float(svm.basis.kernel.gamma)
    else:  # each output's weights stand in for its support vectors
        header["kernel_type"], vectors, coef = "linear", coef.T, np.eye(len(bias))
    extra: dict[str, Any] = {}
    if isinstance(task, Classification):
        sizes, bias = svm.class_sizes, bias if task.has_pairs else _differences(bias)
        if sizes is None:
            pairs = coef if task.has_pairs else _differences(coef)
            vectors, coef, sizes = _by_class(sparse.csr_array(vectors), pairs, task.strata)
        extra = {"label": list(map(int, task.labels)), **_sigmoids(model), "nr_sv": sizes}
    header |= {"nr_class": max(task.strata, 2), "total_sv": len(coef)}
    header |= {"rho": -(bias * scale + shift), **extra}
    first = model.schema.first_index if model.schema else 1
    lines = [
        " ".join(map(str, [key, *np.ravel(values).tolist()])) for key, values in header.items()
    ]
    lines += ["SV", *_lines(coef * scale, sparse.csr_array(vectors), first)]
    write_atomically(path, "".join(f"{line}\n" for line in lines).encode())


def _check(model: Model) -> None:
    svm, task, schema = model.svm, model.task, model.schema
    kernel = describe_kernel(svm.basis.kernel) if isinstance(svm.basis, KernelBasis) else {}
    is_class = isinstance(task, Classification)
    has_whole_labels = all(
        isinstance(label, int | float) and label % 1 == 0 and abs(label) < 2**31
        for label in task.labels
    )
    is_encoded = schema is not None and bool(
        schema.input_width
        or schema.strings
        or any(column.categories or column.kind == "date" for column in schema.inputs)
        or schema.recipe[-2].any()
        or (schema.recipe[-1] != 1).any()
    )
    for cause, holds in {
        "it has no local models; fit with features='exact' or 'nystrom'": isinstance(svm, LocalSVM),
        "it has only linear, poly, rbf and sigmoid kernels, and no Fourier features": (
            svm.basis is not None and kernel.get("name") not in KERNELS
        ),
        "it has no precomputed kernel without its rows": (
            model.about.get("settings", {}).get("kernel") == "precomputed"
        ),
        "it takes one target for each row": not is_class and task.outputs > 1,
        "its classes are whole numbers": is_class and not has_whole_labels,
        "it neither scales nor encodes its input; fit numbers with data.scale false": is_encoded,
    }.items():
        if holds:
            raise ValueError(f"cannot write this model in LIBSVM's format, since {cause}")


def _differences(values: np.ndarray) -> np.ndarray:
    """From class scores to pair scores, whose votes choose the same class."""
    first, second = class_pairs(values.shape[-1], "cpu").numpy()
    return values[..., first] - values[..., second]


def _by_class(vectors: Any, pairs: np.ndarray, classes: int) -> tuple[Any, np.ndarray, list[int]]:
    """LIBSVM keeps a pair's terms with its two classes, so its first class takes all of them."""
    parts, outputs = [], pair_columns(classes, "cpu").numpy()
    for own, columns in enumerate(outputs):
        coef = pairs[:, columns] * (np.arange(classes - 1) >= own)
        parts.append((vectors[used := np.flatnonzero(coef.any(1))], coef[used]))
    rows, coefs = zip(*parts, strict=True)
    return sparse.vstack(rows), np.concatenate(coefs), list(map(len, coefs))


def _sigmoids(model: Model) -> dict[str, Any]:
    calibration, task = model.calibration, model.task
    if calibration is None or task.slots == task.strata:  # class scores have no sigmoids
        return {}
    values = {"probA": calibration.slope, "probB": calibration.pair_offset}
    return {key: -value.cpu().expand(task.outputs).numpy() for key, value in values.items()}


def _lines(coef: np.ndarray, vectors: sparse.csr_array, first: int) -> Iterator[str]:
    vectors.sort_indices()
    for own, start, stop in zip(coef.tolist(), vectors.indptr, vectors.indptr[1:], strict=False):
        entries = zip(
            vectors.indices[start:stop].tolist(), vectors.data[start:stop].tolist(), strict=True
        )
        yield " ".join([*map(repr, own), *(f"{i + first}:{value!r}" for i, value in entries)])
