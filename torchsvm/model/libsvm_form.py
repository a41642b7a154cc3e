"""A model as LIBSVM lays it out, which scikit-learn's estimators and LIBSVM's files both give."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse

from torchsvm.functional.strategies import Strategy, Ties
from torchsvm.linalg import dense_like, rows_like
from torchsvm.model.fitted import Model
from torchsvm.model.precomputed import PRECOMPUTED
from torchsvm.nn.calibration import Calibration
from torchsvm.nn.kernel_names import named_kernel
from torchsvm.nn.svm import KernelBasis, as_centres
from torchsvm.tasks import Classification, OneClass, Regression, Task


@dataclass
class LibsvmForm:
    """A pair's score favours its first class.

    Attributes:
        options: Those of the kernel.
        vectors: Dense or sparse support vectors, sorted by class. With None, `coef` has weights.
        coef: ``(vectors, slots)``
        sizes: How many vectors each class has.
        sigmoids: LIBSVM's A and B for each pair, if it fitted probabilities.
    """

    task: str
    kernel: str
    options: dict[str, Any]
    vectors: Any
    coef: np.ndarray
    bias: np.ndarray
    labels: list[Any] = field(default_factory=list)
    sizes: list[int] | None = None
    sigmoids: tuple[np.ndarray, np.ndarray] | None = None
    strategy: Strategy = "ovo"
    ties: Ties = "first"

    def in_order(self) -> Self:
        """Two classes sorted, so that a single score favours the greater. More keep their order,
        since a tied vote goes to the first.
        """
        if len(self.labels) != 2 or self.labels[0] < self.labels[1]:
            return self
        assert self.sizes is not None
        rows = np.roll(np.arange(len(self.coef)), self.sizes[1])
        turned = replace(self, vectors=self.vectors[rows], coef=-self.coef[rows], bias=-self.bias)
        sigmoids = self.sigmoids and (self.sigmoids[0], -self.sigmoids[1])
        return replace(turned, labels=self.labels[::-1], sizes=self.sizes[::-1], sigmoids=sigmoids)


@torch.inference_mode(False)
def to_model(form: LibsvmForm) -> Model:
    """In float64, with the same decision values and labels."""
    like, task = torch.zeros(0, dtype=torch.float64), _task(form)
    coef, bias = dense_like(form.coef, like), dense_like(form.bias, like)
    if len(bias) != task.outputs or (form.sizes and sum(form.sizes) != len(coef)):
        raise ValueError("its counts of classes, support vectors and intercepts disagree")
    model = Model(task, task.machine(len(coef), None, coef, bias))
    if form.vectors is not None:
        kernel = named_kernel(
            "linear" if form.kernel == PRECOMPUTED else form.kernel, **form.options
        )
        basis = KernelBasis(kernel, as_centres(rows_like(form.vectors, like), like))
        model.svm = task.machine(form.vectors.shape[1], basis, coef, bias, form.sizes)
        model.is_sparse = sparse.issparse(form.vectors) and form.kernel != PRECOMPUTED
        model.about["support_sizes"] = form.sizes or [len(coef)]
        if form.kernel in ("linear", PRECOMPUTED):
            origin = like.new_zeros(model.svm.in_features)
            model.svm, model.expansion = model.svm.collapsed(origin), model.svm
    if form.sigmoids is not None:
        slope, offset = (-values for values in form.sigmoids)
        model.calibration = Calibration(slope, 1.0, offset, follows_scores=False, is_libsvms=True)
    model.about["settings"] = {"kernel": form.kernel, **form.options}
    return model


def _task(form: LibsvmForm) -> Task:
    if form.task == Regression.name:
        return Regression([0], mean=[0.0], deviation=[1.0], tube=[0.0], costs=[1.0])
    if form.task == OneClass.name:
        return OneClass()
    return Classification(form.labels, form.strategy, ties=form.ties)
