"""The options of a fit. `SVC`, `SVMModule` and a config's ``model`` section all take these."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, get_args, get_type_hints

KERNEL_NAMES = ("rbf", "linear", "poly", "sigmoid", "laplacian")
HARD_C = 1e10  # stands for an infinite C; with more, float64 would leave the scores no digits


@dataclass(frozen=True)
class Settings:
    """What SVM to fit.

    Args:
        task: What the targets mean. auto tells classes, numbers and lists of labels apart.
        C: The cost of a margin violation, as in LIBSVM. inf asks for a hard margin.
        nu: The share of rows that may violate the margin. It replaces C for classes, and epsilon
            for regression. A one-class SVM takes 0.5 by default.
        epsilon: In regression, the error that costs nothing.
        scale_target: Whether C and epsilon refer to the standardised regression target.
        kernel: rbf, linear, poly, sigmoid, laplacian, or a kernel module.
        gamma: The kernel's scale: a number, scale for 1 / (features * variance), or auto for
            1 / features.
        degree: The degree of the poly kernel.
        coef0: The constant in the poly and sigmoid kernels.
        strategy: How more than two classes are handled. auto is ovo unless they are very many.
        loss: The hinge, or its square. In regression, they measure the error beyond epsilon.
        penalty: l1 gives a linear model few weights. It needs the squared hinge.
        features: exact expands over support vectors, and local does so in each of many cells;
            nystrom, fourier and linear have a fixed size. auto is exact or else local.
        n_components: The number of Nystrom landmarks or Fourier features.
        class_weight: A factor on C for each label, or balanced.
        fit_intercept: Whether to learn a bias.
        intercept_scaling: If given, a linear model's bias is penalised as the weight of a constant
            feature of this size, as in LIBLINEAR. By default the bias is free.
        break_ties: Tied votes go to the widest summed margin if true, and to the first class if
            false. By default they go to the class with the narrowest defeats.
        probability: Calibrate probabilities by cross-validation, at the cost of five more fits.
        tol: The typical error that the scores may keep, in units of the margin.
        max_iter: The most steps to take, or -1 for an automatic limit.
        batch_size: Rows in a step. The default comes from the data.
        memory_mb: The memory that training may use beyond its input.
        random_state: Seeds every random choice.
    """

    C: float = 1.0
    kernel: Any = "rbf"
    gamma: float | Literal["scale", "auto"] = "scale"
    degree: int = 3
    coef0: float = 0.0
    strategy: Literal["auto", "ovo", "ova", "crammer_singer", "weston_watkins"] = "auto"
    loss: Literal["hinge", "squared_hinge"] = "hinge"
    features: Literal["auto", "exact", "local", "nystrom", "fourier", "linear"] = "auto"
    n_components: int | None = None
    class_weight: dict[Any, float] | Literal["balanced"] | None = None
    fit_intercept: bool = True
    probability: bool = False
    tol: float = 0.1
    max_iter: int = -1
    batch_size: int | None = None
    memory_mb: float = 2048.0
    random_state: int | None = None
    task: Literal["auto", "classification", "regression", "multilabel", "one_class"] = "auto"
    nu: float | None = None
    epsilon: float = 0.1
    scale_target: bool = True
    penalty: Literal["l2", "l1"] = "l2"
    intercept_scaling: float | None = None
    break_ties: bool | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            self._require(name, getattr(self, name) in choices, f"one of {', '.join(choices)}")
        self._require("C", _is_positive(self.C) or math.inf == self.C, "a positive number")
        for name in ("tol", "memory_mb"):
            self._require(name, _is_positive(getattr(self, name)), "a positive, finite number")
        for name in ("n_components", "batch_size"):
            value = getattr(self, name)
            self._require(name, value is None or _is_whole(value, 1), "a positive whole number")
        is_kernel = self.kernel in KERNEL_NAMES or hasattr(self.kernel, "state_dict")
        self._require("kernel", is_kernel, f"one of {', '.join(KERNEL_NAMES)}, or an nn.Module")
        is_gamma = self.gamma in ("scale", "auto") or _is_positive(self.gamma)
        self._require("gamma", is_gamma, "a positive number, 'scale' or 'auto'")
        self._require("degree", _is_whole(self.degree, 0), "a whole number of at least 0")
        self._require("coef0", isinstance(self.coef0, Real) and math.isfinite(self.coef0), "finite")
        self._require(
            "max_iter", self.max_iter == -1 or _is_whole(self.max_iter, 1), "positive or -1"
        )
        is_seed = self.random_state is None or _is_whole(self.random_state, 0)
        self._require("random_state", is_seed, "a whole number of at least 0")
        weights = self.class_weight
        is_map = isinstance(weights, dict) and all(
            w == 0 or _is_positive(w) for w in weights.values()
        )
        expected = "'balanced' or a dict of labels and weights that are not negative"
        self._require("class_weight", is_map or weights in (None, "balanced"), expected)
        self._require("epsilon", self.epsilon == 0 or _is_positive(self.epsilon), "at least 0")
        self._require("break_ties", self.break_ties in (None, False, True), "true or false")
        if self.nu is not None:
            self._require("nu", _is_positive(self.nu) and self.nu <= 1, "above 0 and at most 1")
            self._require("loss", not self.is_squared, "hinge if nu is set")
        if self.intercept_scaling is not None:
            self._require("intercept_scaling", _is_positive(self.intercept_scaling), "positive")
            self._require("kernel", self.kernel == "linear", "linear if intercept_scaling is set")
        if self.penalty == "l1":
            for name, choices in _FOR_L1.items():
                self._require(name, getattr(self, name) in choices, f"{choices[0]} for penalty l1")

    @property
    def is_squared(self) -> bool:
        return self.loss == "squared_hinge"

    @property
    def bias_penalty(self) -> float:
        """The bias's square counts this much, beside a weight's."""
        return self.intercept_scaling**-2 if self.fit_intercept and self.intercept_scaling else 0.0

    @property
    def has_free_bias(self) -> bool:
        return self.fit_intercept and not self.intercept_scaling

    @property
    def seed(self) -> int:
        return int(self.random_state or 0)

    def arguments(self) -> dict[str, Any]:
        """As plain Python values. A kernel module is left out."""
        return self.arguments_from_plain(self.plain())

    @staticmethod
    def arguments_from_plain(values: dict[str, Any]) -> dict[str, Any]:
        values = values | {"C": math.inf} if values.get("C") == "inf" else dict(values)
        if isinstance(values.get("class_weight"), list):
            values["class_weight"] = dict(values["class_weight"])
        return values

    def plain(self) -> dict[str, Any]:
        """As JSON values. Class weights become pairs, because JSON keys can only be text."""
        values = {k: _plain(v) for k, v in vars(self).items()}
        if isinstance(self.class_weight, dict):
            values["class_weight"] = [[_plain(k), float(v)] for k, v in self.class_weight.items()]
        if math.isinf(self.C):
            values["C"] = "inf"
        if not isinstance(self.kernel, str):
            del values["kernel"]
        return values

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"{name} must be {expected}, got {getattr(self, name)!r}")


_CHOICES = {
    name: get_args(get_type_hints(Settings)[name])
    for name in ("task", "strategy", "loss", "penalty", "features")
}
_FOR_L1: dict[str, tuple[Any, ...]] = {
    "kernel": ("linear",),
    "loss": ("squared_hinge",),
    "strategy": ("ova", "ovo", "auto"),
    "features": ("linear", "auto"),
    "batch_size": (None,),
}


def _plain(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value


def _is_positive(value: object) -> bool:
    return isinstance(value, Real) and 0 < float(value) < math.inf


def _is_whole(value: object, least: int) -> bool:
    return isinstance(value, Integral) and int(value) >= least
