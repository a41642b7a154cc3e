"""Two accelerator workloads: Fashion-MNIST, and 10 million rows with 4,096 features."""

import numpy as np
import public_sets
from make_large_task import draw
from measuring import measure, timed
from shared_options import add_device

from torchsvm import SVC


def add_options(parser):
    add_device(parser, "cuda")
    parser.add_argument("--rows", type=int, default=10_000_000)


def run(arguments):
    x, y = draw(arguments.rows, 0, 0)
    SVC(device=arguments.device).fit(x[:2000], y[:2000])  # start the device before timing
    svc = SVC(features="fourier", n_components=4096, device=arguments.device)
    _, seconds = timed(svc.partial_fit, x, y, np.unique(y))
    print(f"one epoch, set-up included: {len(y) / seconds / 1e6:.2f} million rows a second")
    if public_sets.FASHION_FOLDER.exists():
        result = measure(SVC(C=10, device=arguments.device), *public_sets.load_fashion())
        print(f"Fashion-MNIST: {result['accuracy']:.2f}% in {result['fit']:.2f} s")
    else:
        print(f"Fashion-MNIST skipped: {public_sets.FASHION_FOLDER} is missing")
