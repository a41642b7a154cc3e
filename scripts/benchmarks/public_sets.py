"""The public benchmark sets as dense float32 arrays, with their reference settings."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd

FASHION_FOLDER = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
LARGE = {
    "fashion": {"C": 10, "gamma": "scale"},
    "covtype-93k": {"C": 32, "gamma": 8},
    "cod-rna": {"C": 8, "gamma": 0.125},
    "ijcnn1": {"C": 32, "gamma": 2},
    "a9a": {"C": 1, "gamma": 0.05},
    "letter": {"C": 16, "gamma": 4},
}
SMALL = {"usps": {"C": 10, "gamma": "scale"}, "satimage": {"C": 4, "gamma": 2}}
SETTINGS = LARGE | SMALL
REGRESSION = {
    "diamonds": {"C": 10, "gamma": "scale"},
    "protein": {"C": 4, "gamma": 2},
    "kin40k": {"C": 10, "gamma": 0.25},
    "cadata": {"C": 4, "gamma": 0.5},
    "pol": {"C": 10, "gamma": "scale"},
    "cpusmall": {"C": 10, "gamma": "scale"},
    "abalone": {"C": 1, "gamma": "scale"},
}
ANOMALIES = "smtp", "mammography", "annthyroid"
LABELS = {"yeast": 14, "bibtex": 159, "goemotions": 28}


def load_fashion(folder=FASHION_FOLDER):
    """x_train, y_train, x_test, y_test, with pixels in [0, 1]."""

    def read(name, header):
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

    arrays = []
    for split in ("train", "t10k"):
        images = read(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 784)
        labels = read(f"{split}-labels-idx1-ubyte.gz", 8)
        arrays += [images.astype(np.float32) / 255, labels.astype(np.int64)]
    return arrays


def load_covtype(folder):
    """All 581,012 rows in random order, with columns scaled to [0, 1], and labels 1 to 7."""
    files = [Path(folder) / "covtype" / f"{split}.parquet" for split in ("train", "test")]
    table = pd.concat(map(pd.read_parquet, files))
    y, x = table.pop("y").to_numpy(), table.to_numpy(np.float32)
    return np.ascontiguousarray((x - x.min(0)) / np.ptp(x, axis=0)), y


def load_flights(folder):
    """x_train, y_train, x_test, y_test of nycflights13, as the reader encodes them."""
    from torchsvm.data import read_data, read_training_data

    folder = Path(folder) / "nycflights13"
    train, _, schema = read_training_data(folder / "train.parquet", target="y")
    return *train.load()[:2], *read_data(folder / "test.parquet", schema).load()[:2]


def load(name, folder, sparse=False):
    """x_train, y_train, x_test, y_test of a set that has train.svm.gz and test.svm.gz."""
    if name == "fashion":
        return load_fashion()
    from sklearn.datasets import load_svmlight_files

    files = [Path(folder) / name / f"{split}.svm.gz" for split in ("train", "test")]
    x, y, x_test, y_test = load_svmlight_files(files, dtype=np.float32, zero_based=False)
    for matrix in (x, x_test):  # LIBLINEAR takes no other indices
        matrix.indices, matrix.indptr = (
            matrix.indices.astype(np.int32),
            matrix.indptr.astype(np.int32),
        )
    if not sparse:
        x, x_test = x.toarray(), x_test.toarray()
    if name == "cod-rna":
        mean, deviation = x.mean(0), x.std(0)
        x, x_test = (x - mean) / deviation, (x_test - mean) / deviation
    return x, y.astype(np.int64), x_test, y_test.astype(np.int64)


def _tables(folder):
    return [pd.read_parquet(Path(folder) / f"{split}.parquet") for split in ("train", "test")]


def load_regression(name, folder):
    """Numbers and the target standardised, and text one-hot."""
    train, test = _tables(Path(folder) / "regression" / name)
    numbers = train.select_dtypes("number").astype(float)
    table = pd.concat([train, test])
    table[numbers.columns] = (table[numbers.columns] - numbers.mean()) / numbers.std().replace(0, 1)
    y, x = table.pop("y").to_numpy(), np.ascontiguousarray(pd.get_dummies(table), np.float32)
    return x[: len(train)], y[: len(train)], x[len(train) :], y[len(train) :]


def load_anomalies(name, folder):
    """The normal training rows, the test rows, and which of those are anomalies; standardised."""
    train, test = _tables(Path(folder) / "anomaly" / name)
    is_normal, y = train.pop("y") == 0, test.pop("y").to_numpy()
    x, x_test = (
        np.ascontiguousarray((rows - train.mean()) / train.std(), np.float32)
        for rows in (train[is_normal], test)
    )
    return x, None, x_test, y


def load_multilabel(name, folder):
    """yeast as dense rows, bibtex as sparse ones, and goemotions as the tf-idf of its words."""
    import arff
    from scipy import sparse
    from sklearn.feature_extraction.text import TfidfVectorizer

    folder, arrays, words = (
        Path(folder, "multilabel", name),
        [],
        TfidfVectorizer(sublinear_tf=True),
    )
    for split in ("train", "test"):
        if name == "goemotions":
            table = pd.read_csv(folder / f"{split}.tsv.gz", sep="\t", header=None, dtype=str)
            x = words.fit_transform(table[0]) if split == "train" else words.transform(table[0])
            arrays += [x, table[1].str.get_dummies(",").to_numpy()]
            continue
        with gzip.open(folder / f"{split}.arff.gz", "rt") as file:
            values = np.array(arff.load(file, encode_nominal=True)["data"], np.float32)
        x, y = np.hsplit(values, [-LABELS[name]])
        arrays += [sparse.csr_matrix(x) if name == "bibtex" else x.copy(), y.astype(int)]
    return arrays
