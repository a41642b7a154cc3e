"""Whether a model's description agrees with itself and with its tensors, which have a checksum."""

import math
from dataclasses import fields
from typing import Any, get_args

import numpy as np
from torch import Tensor

from torchsvm.data.schema import Kind, Schema
from torchsvm.functional.strategies import Strategy, Ties
from torchsvm.model.fitted import Classifier
from torchsvm.settings import Settings


def check_description(description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Before anything is built, so that a wrong count allocates nothing."""
    classes, width, sizes = (description[key] for key in ("classes", "in_features", "class_sizes"))
    coef, strategy = tensors["coef"], description["strategy"]
    _require("strategy", strategy in get_args(Strategy))
    _require("classes", _is_list_of(classes, str | int | float))
    _require("classes", len(set(classes)) == len(classes))
    columns = math.comb(len(classes), 2) if strategy == "ovo" else len(classes)
    _require("classes or strategy", columns == len(tensors["bias"]))
    if sizes is None:
        _require("class_sizes", coef.shape[1] == columns)
    else:
        _require("class_sizes", _is_list_of(sizes, int) and len(sizes) == len(classes))
        _require("class_sizes", min(sizes) >= 0 and sum(sizes) == len(coef) and strategy == "ovo")
    has_basis = bool(tensors.keys() & {"centres", "centre_values", "frequencies"})
    _require("kernel", has_basis == (description["kernel"] is not None))
    _require("in_features", isinstance(width, int))
    if "centres" in tensors:
        _require("in_features", width == tensors["centres"].shape[1])
    elif "frequencies" in tensors:
        _require("in_features", width in tensors["frequencies"].shape)
    elif not has_basis:
        _require("in_features", width == len(coef))
    options = [v for k, v in (description["kernel"] or {}).items() if k not in ("name", "custom")]
    _require("kernel", _are_finite(options))


def check_classifier(classifier: Classifier) -> None:
    about, width = classifier.about, classifier.svm.in_features
    _require("ties", classifier.svm.ties in get_args(Ties))
    for name, values in classifier.calibration.named_buffers() if classifier.calibration else ():
        length = len(classifier.classes if name == "offset" else classifier.svm.bias)
        _require("calibration", values.shape in ((), (length,)) and bool(values.isfinite().all()))
    _require("settings", about.get("settings", {}).keys() <= {f.name for f in fields(Settings)})
    if "feature_names" in about:
        names = about["feature_names"]
        _require("feature_names", _is_list_of(names, str) and len(names) == width)
    if (schema := classifier.schema) is not None:
        _require("classes", schema.classes == classifier.classes)
        _require("schema", schema.num_features == width or bool(about.get("has_backbone")))
        _check_schema(schema)


def _check_schema(schema: Schema) -> None:
    for column in schema.columns:
        is_whole = column.kind in get_args(Kind) and isinstance(column.name, str)
        _require(f"column {column.name!r}", is_whole and _is_list_of(column.categories, str))
    *_, fill, shift, scale = schema.recipe
    for values in (fill, shift, scale):
        _require("schema", len(values) in (0, schema.num_features) and _are_finite(values))
    _require("schema", bool(scale.all()) and isinstance(schema.first_index, int))


def _is_list_of(values: Any, kind: Any) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(value, kind) for value in values)


def _are_finite(values: Any) -> bool:
    array = np.asarray(values)
    return array.ndim == 1 and array.dtype.kind in "biuf" and bool(np.isfinite(array).all())


def _require(entry: str, holds: bool) -> None:
    if not holds:
        raise ValueError(f"the entry for {entry} does not fit the rest of the model")
