"""A folder of images with train/ and test/ in it. Times cover whole processes."""

import json
import tempfile
from pathlib import Path

from measuring import timed
from processes import in_own_process, torchsvm_output

NETWORK = "timm/resnet18.a1_in1k"


def plain_loop(folder):
    """What a user of timm and scikit-learn would write."""
    import timm
    import torch
    from sklearn.svm import SVC
    from torchvision.datasets import ImageFolder

    model = timm.create_model(f"hf-hub:{NETWORK}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    @torch.no_grad()
    def features(split):
        images = ImageFolder(folder / split, transform)
        batches = torch.utils.data.DataLoader(images, 32)
        return torch.cat([model(x) for x, _ in batches]).numpy(), images.targets

    return SVC().fit(*features("train")).score(*features("test"))


def add_options(parser):
    parser.add_argument("--images", type=Path, required=True, help="such as CIFAR-10 in folders")


def run(arguments):
    folder = arguments.images
    accuracy, peer = timed(in_own_process, plain_loop, folder)
    print(f"timm and SVC: {100 * accuracy:.1f}% in {peer:.1f} s")
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        options = ["--data.train", folder / "train", "--data.test", folder / "test", "--out", out]
        options += ["--network.pretrained", NETWORK, "--data.cache_dir", scratch, "--overwrite"]
        for name, command, *more in [
            ("fit", "fit"),
            ("a second fit", "fit"),
            ("tune, after it", "tune"),
            ("fit in float32", "fit", "--network.precision", "float32"),
        ]:
            _, seconds = timed(torchsvm_output, command, *options, *more)
            accuracy = json.loads((out / "metrics.json").read_text())["test_accuracy"]
            print(f"{name}: {100 * accuracy:.1f}% in {seconds:.1f} s, {peer / seconds:.1f}x")
