"""The kernel and the loss of a run whose config names none."""

from dataclasses import replace

from torchsvm.data import Dataset, Schema
from torchsvm.devices import Device
from torchsvm.settings import Settings
from torchsvm.tasks import OneClass
from torchsvm.training.datamodule import task_of_schema
from torchsvm.training.search import is_clearly_better

KERNEL_OPTIONS = ("gamma", "degree", "coef0", "n_components")  # to set one is to ask for a kernel


def for_text(
    settings: Settings, unset: list[str], schema: Schema, rows: Dataset, device: Device
) -> Settings:
    """Words are best weighed by a linear model with the squared hinge, as LinearSVC's is.

    Other columns beside them may need the RBF kernel, so a trial on some rows decides.
    """
    wants_kernel = any(
        getattr(settings, name) != getattr(Settings, name) for name in KERNEL_OPTIONS
    )
    wants_kernel |= settings.features not in ("auto", "linear", "exact")
    linear = replace(settings, kernel="linear") if "kernel" in unset else settings
    if schema.task == OneClass.name or wants_kernel or linear.kernel != "linear":
        return settings
    if "loss" in unset and settings.nu is None:
        linear = replace(linear, loss="squared_hinge")
    may_choose = "kernel" in unset and settings.features != "linear"
    if may_choose and (schema.inputs or schema.embedded):
        is_curved = is_clearly_better(settings, linear, rows, task_of_schema(schema), device)
        return settings if is_curved else linear
    return linear
