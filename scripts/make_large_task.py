"""Write a non-linear two-class task of any size, whose best possible accuracy is known.

The 28 features are noisy mixtures of four hidden factors. The class is the sign of a plane plus
waves in those factors, and 5% of the labels are then flipped, so no classifier can beat 95%.
The shorter a wave, the more rows a smooth kernel needs to follow it. Every seed draws new rows
of the same task.

    python scripts/make_large_task.py data/train --rows 5_000_000 --format csv
    python scripts/make_large_task.py data/test --rows 200_000 --format csv --seed 1
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from tqdm import tqdm

FEATURES, FACTORS, WAVES = 28, 4, 12
NOISE = 0.005
FLIPPED = 0.05
PART_ROWS = 250_000


def unit_columns(matrix):
    return (matrix / np.linalg.norm(matrix, axis=0)).astype(np.float32)


_task = np.random.RandomState(28)  # unlike `default_rng`, the same in every NumPy version
MIXING = unit_columns(_task.normal(size=(FACTORS, FEATURES)))
UNMIXING = np.linalg.pinv(MIXING)
PLANE = unit_columns(_task.normal(size=FACTORS))
FREQUENCIES = unit_columns(_task.normal(size=(FACTORS, WAVES))) * np.linspace(1.2, 4.6, WAVES)
PHASES = _task.uniform(0, 2 * np.pi, WAVES)


def best_labels(x):
    """What the best possible classifier predicts: -1 or 1."""
    factors = x @ UNMIXING
    waves = np.cos((factors @ FREQUENCIES + PHASES).astype(np.float32)).sum(axis=1)
    return np.where(1.2 * (factors @ PLANE) + waves > 0, 1, -1).astype(np.int8)


def draw(rows, seed, part=0):
    """Features, rounded so that every format holds the same values, and labels."""
    rng = np.random.default_rng([seed, part])
    factors = (rng.random((rows, FACTORS), np.float32) - 0.5) * 12**0.5
    x = (factors @ MIXING + NOISE * rng.standard_normal((rows, FEATURES), np.float32)).round(4)
    y = best_labels(x)
    return x, np.where(rng.random(rows) < FLIPPED, -y, y)


def as_table(x, y):
    names = [f"x{index}" for index in range(1, FEATURES + 1)]
    return pa.table([*np.ascontiguousarray(x.T), y], [*names, "label"])


def write_csv(stem, x, y):
    pyarrow.csv.write_csv(as_table(x, y), f"{stem}.csv")


def write_parquet(stem, x, y):
    pyarrow.parquet.write_table(as_table(x, y), f"{stem}.parquet", use_dictionary=False)


def write_npy(stem, x, y):
    np.save(f"{stem}-x.npy", x)
    np.save(f"{stem}-y.npy", y)


def write_pairs(path, x, y, after_label):
    *features, label = (column.cast(pa.string()) for column in as_table(x, y).columns)
    pieces = [piece for i, column in enumerate(features, 1) for piece in (f" {i}:", column)]
    lines = pa.table({"line": pc.binary_join_element_wise(label, after_label, *pieces, "")})
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    pyarrow.csv.write_csv(lines, path, options)


WRITERS = {
    "csv": write_csv,
    "parquet": write_parquet,
    "npy": write_npy,
    "libsvm": lambda stem, x, y: write_pairs(f"{stem}.svm", x, y, ""),
    "vw": lambda stem, x, y: write_pairs(f"{stem}.vw", x, y, " |"),
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="a new or empty folder for the parts")
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--format", choices=WRITERS, default="parquet")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.rows < 1 or arguments.seed < 0:
        parser.error("--rows must be positive and --seed must not be negative")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    if any(arguments.folder.iterdir()):
        parser.error(f"{arguments.folder} is not empty")
    for part, start in enumerate(tqdm(range(0, arguments.rows, PART_ROWS), unit="part", delay=1)):
        x, y = draw(min(PART_ROWS, arguments.rows - start), arguments.seed, part)
        WRITERS[arguments.format](arguments.folder / f"part-{part:05}", x, y)
    print(f"{arguments.rows:,} rows in {arguments.folder}; best possible accuracy {1 - FLIPPED}")


if __name__ == "__main__":
    main()
