from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse

from torchsvm.data import read_training_data, stream


def dense(x):
    return x.toarray() if sparse.issparse(x) else x


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHSVM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def write(tmp_path):
    def write(content, name="data.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def fit():
    """Reads training data, unscaled unless asked, into dense `x`, `labels` and `schema`."""

    def fit(source, scale=False, **options):
        dataset, _, schema = read_training_data(source, scale=scale, **options)
        x, y, _ = dataset.load()
        kinds = {column.name: column.kind for column in schema.columns}
        labels = [schema.classes[index] for index in y]
        return SimpleNamespace(x=dense(x), labels=labels, schema=schema, kinds=kinds, rows=dataset)

    return fit


@pytest.fixture
def encode():
    """Streams a file into one dense array."""

    def encode(source, schema, **options):
        return np.concatenate(
            [dense(batch.x) for batch in stream(source, schema, False, **options)]
        )

    return encode


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes small text files span many blocks."""
    monkeypatch.setattr("torchsvm.data.readers.text.BLOCK_BYTES", 200)
