"""The network under a run's SVM: its options, and the defaults that depend on its kind."""

from dataclasses import replace

from torchsvm.cli.config import NetworkSettings
from torchsvm.cli.end_to_end import check_options, has_linear_head
from torchsvm.data import Schema
from torchsvm.data.errors import listing
from torchsvm.runs import shaped
from torchsvm.settings import Settings

# A network, unlike a solver, does not stop by itself. A pretrained one needs few, small steps.
EPOCHS, BATCH_SIZE = 10, 128
TUNING_EPOCHS, TUNING_BATCH_SIZE = 3, 32


def settled(network: NetworkSettings, settings: Settings, has_datamodule: bool) -> NetworkSettings:
    """Checked, with the defaults filled in."""
    if network.pretrained is None and network.backbone is None:
        if replace(network, batch_size=None) != NetworkSettings() or network.batch_size not in (
            None,
            BATCH_SIZE,
        ):
            raise ValueError("the network options need network.pretrained or network.backbone")
        return network
    if network.pretrained is not None and (
        network.backbone is not None or network.input_shape or has_datamodule
    ):
        raise ValueError(
            "network.pretrained takes the images or text of data.train, and no network.backbone, "
            "network.input_shape or datamodule"
        )
    if network.frozen and (network.augment or network.warm_start):
        raise ValueError("network.augment and network.warm_start need network.frozen: false")
    if network.augment and not network.pretrained:
        raise ValueError("network.augment needs network.pretrained")
    if not network.frozen:
        check_options(settings, network)
    starts_warm = bool(network.pretrained) and not network.frozen and has_linear_head(settings)
    return replace(
        network,
        backbone=None
        if network.backbone is None
        else shaped(network.backbone, network.input_shape),
        batch_size=network.batch_size or (TUNING_BATCH_SIZE if network.pretrained else BATCH_SIZE),
        warm_start=starts_warm if network.warm_start is None else network.warm_start,
    )


def check_fine_tuning(network: NetworkSettings, schema: Schema) -> None:
    if others := [column.name for column in (*schema.inputs, *schema.counted)]:
        raise ValueError(
            f"fine-tuning learns from the {schema.embedded[0].kind} alone; name {listing(others)} "
            "in data.ignore, or leave the network frozen"
        )
    if network.augment and not schema.has_images:
        raise ValueError("network.augment is for images, and this network takes text")
