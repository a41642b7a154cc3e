"""Whether a model's description agrees with itself and with its tensors, which have a checksum."""

from dataclasses import fields
from typing import Any, get_args

import numpy as np
from torch import Tensor

from torchsvm.data.schema import Kind, Schema
from torchsvm.data.strings.terms import UNKNOWN, decoded
from torchsvm.model.fitted import Model
from torchsvm.settings import Settings
from torchsvm.tasks import restore_task
from torchsvm.tasks.task import require


def check_description(description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Before anything is built, so that a wrong count allocates nothing."""
    task, width, sizes = (
        restore_task(description),
        description["in_features"],
        description["class_sizes"],
    )
    coef = tensors["coef"]
    require("classes", _is_list_of(task.labels, str | int | float))
    require("classes or strategy", task.outputs == len(tensors["bias"]))
    require("class_sizes", coef.shape[1] == (task.outputs if sizes is None else task.slots))
    if sizes is not None:
        require("class_sizes", _is_list_of(sizes, int) and len(sizes) == task.strata)
        require("class_sizes", min(sizes) >= 0 and sum(sizes) == len(coef))
    has_basis = bool(tensors.keys() & {"centres", "centre_values", "frequencies"})
    require("kernel", has_basis == (description["kernel"] is not None))
    require("in_features", isinstance(width, int))
    if "centres" in tensors:
        require("in_features", width == tensors["centres"].shape[1])
    elif "frequencies" in tensors:
        require("in_features", width in tensors["frequencies"].shape)
    elif not has_basis:
        require("in_features", width == len(coef))
    options = [v for k, v in (description["kernel"] or {}).items() if k not in ("name", "custom")]
    require("kernel", _are_finite(options))


def check_model(model: Model, has_backbone: bool) -> None:
    task, width, names = model.task, model.svm.in_features, model.feature_names
    for name, values in model.calibration.named_buffers() if model.calibration else ():
        length = len(task.labels) if name == "offset" else task.outputs
        require("calibration", values.shape in ((), (length,)) and bool(values.isfinite().all()))
    known = {field.name for field in fields(Settings)}
    require("settings", model.about.get("settings", {}).keys() <= known)
    require("feature_names", names is None or (_is_list_of(names, str) and len(names) == width))
    if (schema := model.schema) is not None:
        require("classes", (schema.task, schema.classes) == (task.name, task.labels))
        require("schema", schema.num_features == width or has_backbone)
        _check_schema(schema)


def _check_schema(schema: Schema) -> None:
    for column in schema.columns:
        is_whole = column.kind in get_args(Kind) and isinstance(column.name, str)
        require(f"column {column.name!r}", is_whole and _is_list_of(column.categories, str))
    width = sum(column.width for column in schema.inputs) if schema.columns else schema.num_features
    for column in schema.counted:
        hashes, idf = decoded(column)
        are_hashes = len(hashes) == len(idf) and 0 <= hashes.min() <= hashes.max() <= UNKNOWN
        require(f"column {column.name!r}", are_hashes and _are_finite(idf))
    require("schema", bool(schema.embedded) == bool(schema.embedding_width))
    strings = sum(column.width for column in schema.counted) + schema.embedding_width
    require("schema", width + strings == schema.num_features)
    divisors = schema.embedding_divisors
    require(
        "embedding_scale", len(divisors) == schema.embedding_width and bool((divisors > 0).all())
    )
    *_, fill, shift, scale = schema.recipe
    for values in (fill, shift, scale):
        require("schema", len(values) in (0, width) and _are_finite(values))
    require("schema", bool(scale.all()) and isinstance(schema.first_index, int))


def _is_list_of(values: Any, kind: Any) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(value, kind) for value in values)


def _are_finite(values: Any) -> bool:
    array = np.asarray(values)
    return array.ndim == 1 and array.dtype.kind in "biuf" and bool(np.isfinite(array).all())
