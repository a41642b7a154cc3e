"""A model as plain JSON values and named tensors. Folders, checkpoints and pickles hold it."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from torchsvm.data.schema import Schema
from torchsvm.model.fitted import About, Model
from torchsvm.nn.calibration import Calibration
from torchsvm.nn.features import RandomFourierFeatures
from torchsvm.nn.kernel_names import describe_kernel, restore_kernel
from torchsvm.nn.local import Expansions, LocalSVM
from torchsvm.nn.router import Router
from torchsvm.nn.svm import SVM, KernelBasis
from torchsvm.tasks import restore_task

FORMAT, VERSION = "torchsvm-model", 5
Packed = tuple[dict[str, Any], dict[str, Tensor]]


def pack(model: Model) -> Packed:
    svm, calibration = model.svm, model.calibration
    basis = cast(KernelBasis | RandomFourierFeatures | None, svm.basis)
    tensors: dict[str, Tensor] = {"coef": svm.coef, "bias": svm.bias}
    if isinstance(basis, RandomFourierFeatures):
        tensors["frequencies"] = basis.frequencies
        tensors["phase"] = basis.projection()[1]
    elif basis is not None and basis.centres.is_sparse:
        tensors["centre_positions"] = basis.centres.coalesce().indices()
        tensors["centre_values"] = basis.centres.coalesce().values()
    elif basis is not None:
        tensors["centres"] = basis.centres
    if basis is not None:
        tensors |= {f"kernel.{name}": value for name, value in basis.kernel.state_dict().items()}
    if isinstance(svm, LocalSVM):
        tensors |= _local_tensors(svm)
    if model.support is not None:
        tensors["support"] = model.support
    names = {} if model.feature_names is None else {"feature_names": model.feature_names}
    description = {
        "format": FORMAT,
        "version": VERSION,
        **model.task.fields(),
        "in_features": svm.in_features,
        "class_sizes": svm.class_sizes,
        "kernel": None if basis is None else describe_kernel(basis.kernel),
        "calibration": None if calibration is None else calibration.arguments(),
        "schema": None if model.schema is None else model.schema.to_dict(),
        "about": {**model.about, **names, "sparse": model.is_sparse},
    }
    return description, {k: v.detach().cpu().contiguous() for k, v in tensors.items()}


@torch.inference_mode(False)
def unpack(
    description: dict[str, Any], tensors: dict[str, Tensor], kernel: nn.Module | None = None
) -> Model:
    """The inverse of `pack`, for any version so far. A custom kernel must be handed in."""
    refuse_newer(description, "the model")
    task, about = restore_task(description), description["about"]
    width, schema, calibration = (description[k] for k in ("in_features", "schema", "calibration"))
    basis = None
    if description["kernel"] is not None:
        kernel = restore_kernel(description["kernel"], kernel).to(tensors["coef"])
        kernel.load_state_dict(prefixed(tensors, "kernel."))
        basis = _basis(kernel, tensors, width)
    svm = task.machine(width, basis, tensors["coef"], tensors["bias"], description["class_sizes"])
    return Model(
        task,
        _local_svm(svm, tensors) if "share" in tensors else svm,
        None if calibration is None else Calibration(**calibration),
        None if schema is None else Schema.from_dict(schema),
        tensors.get("support"),
        feature_names=about.get("feature_names"),
        is_sparse=about.get("sparse", False),
        about=cast(About, {key: about[key] for key in About.__annotations__ if key in about}),
    )


def choices_behind(model: Model) -> dict[str, Any]:
    """Those of the plan that trained `model`, for releases that stored them only as a sentence."""
    basis, words = model.svm.basis, model.about["model"].split(", ")
    features = (
        "linear" if basis is None else "nystrom" if isinstance(basis, KernelBasis) else "fourier"
    )
    features = features if model.support is None else "exact"
    _, bracket, reason = words[0].partition(" (")
    return {
        "features": features,
        "size": len(model.svm.coef) * (features in ("nystrom", "fourier")),
        "reason": bracket + reason,
        "dtype": words[-1],
        "task": {"strategy": model.svm.strategy},
    }


def refuse_newer(description: dict[str, Any], name: object) -> None:
    if description["version"] > VERSION:
        raise ValueError(
            f"{name} has format version {description['version']}, which is newer than this "
            f"torchsvm reads ({VERSION}); upgrade torchsvm"
        )


def prefixed(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The state dict of one part."""
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def _local_tensors(svm: LocalSVM) -> dict[str, Tensor]:
    parts = svm.expansions()._asdict()
    if svm.vectors.is_sparse:
        vectors = parts.pop("vectors").coalesce()
        parts |= {"positions": vectors.indices(), "values": vectors.values()}
    tensors = {f"local.{name}": values for name, values in parts.items()}
    return tensors | svm.router.state_dict(prefix="router.") | {"share": svm.share}


def _local_svm(whole: SVM, tensors: dict[str, Tensor]) -> LocalSVM:
    parts = prefixed(tensors, "local.")
    if "values" in parts:
        shape = int(parts["sizes"][:, 0].sum()), whole.in_features
        parts["vectors"] = _sparse(parts.pop("positions"), parts.pop("values"), shape)
    router = Router(**prefixed(tensors, "router."))
    return LocalSVM(whole, router, Expansions(**parts), float(tensors["share"]))


def _sparse(positions: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    return torch.sparse_coo_tensor(positions, values, shape, check_invariants=True).coalesce()


def _basis(
    kernel: nn.Module, tensors: dict[str, Tensor], width: int
) -> KernelBasis | RandomFourierFeatures:
    coef = tensors["coef"]
    if "centres" in tensors:
        return KernelBasis(kernel, tensors["centres"])
    if "centre_values" in tensors:
        parts = tensors["centre_positions"], tensors["centre_values"]
        return KernelBasis(kernel, _sparse(*parts, (len(coef), width)))
    features = RandomFourierFeatures(
        width, len(coef), kernel, orthogonal=False, seed=0, device=coef.device, dtype=coef.dtype
    )
    features.frequencies.copy_(tensors["frequencies"])
    features.phase.copy_(tensors["phase"])
    return features
