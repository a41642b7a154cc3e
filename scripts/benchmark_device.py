"""Two accelerator workloads: Fashion-MNIST, and 10 million rows with 4,096 features."""

import argparse

import benchmark_data
import numpy as np
from benchmark_tools import measure, timed
from make_large_task import draw

from torchsvm import SVC

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rows", type=int, default=10_000_000)
    arguments = parser.parse_args()
    x, y = draw(arguments.rows, 0, 0)
    SVC(device=arguments.device).fit(x[:2000], y[:2000])  # start the device before timing
    svc = SVC(features="fourier", n_components=4096, device=arguments.device)
    _, seconds = timed(svc.partial_fit, x, y, np.unique(y))
    print(f"one epoch, set-up included: {len(y) / seconds / 1e6:.2f} million rows a second")
    if benchmark_data.FASHION_FOLDER.exists():
        result = measure(SVC(C=10, device=arguments.device), *benchmark_data.load_fashion())
        print(f"Fashion-MNIST: {result['accuracy']:.2f}% in {result['fit']:.2f} s")
    else:
        print(f"Fashion-MNIST skipped: {benchmark_data.FASHION_FOLDER} is missing")
