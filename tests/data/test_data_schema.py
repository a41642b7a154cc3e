"""What is learned from the training rows: scaling, hold-out, and the saved schema."""

import json
import subprocess
import sys
import tracemalloc
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse

from torchsvm.data import Column, DataError, Schema, read_training_data, shuffled_batches, stream

RNG = np.random.default_rng(0)
UNIT = RNG.random((200, 60))
TABLE = pd.DataFrame(
    {
        "age": np.where(RNG.random(200) < 0.1, np.nan, RNG.normal(40, 10, 200)),
        "town": RNG.choice(["Oslo", "Rome", "rome", None], 200),
        "seconds": 1.7e9 + RNG.integers(50, size=200),
        "label": RNG.choice(["no", "yes"], 200),
    }
)


@pytest.fixture
def save(tmp_path):
    def save(x, y=None):
        (sparse.save_npz if sparse.issparse(x) else np.savez)(tmp_path / "x.npz", x)
        np.save(tmp_path / "y.npy", np.arange(x.shape[0]) % 2 if y is None else y)
        return tmp_path / "x.npz"

    return save


@pytest.mark.parametrize(
    ("x", "is_scaled"),
    [
        (2 * UNIT - 1, False),
        (UNIT < 0.1, False),
        ((UNIT * np.r_[[0, 3, 20], [255] * 57]).astype(np.uint8), False),
        (UNIT[:, :3] * [1, 1, 100], True),
        (UNIT[:, :3] * [1, 1, 0.001], True),
        (UNIT[:, :2] + np.array([0, 1000]), True),
        (UNIT * np.r_[1e4, [1] * 59], True),
    ],
)
def test_auto_scaling_acts_only_where_scales_differ(x, is_scaled, save, fit):
    result = fit(save(x), scale="auto")
    expected = (x - x.mean(0)) / x.std(0) if is_scaled else x
    np.testing.assert_allclose(result.x, expected, atol=1e-3)
    assert result.rows.variance == pytest.approx(expected.var(), rel=1e-4)


def test_scaling_keeps_sparse_data_sparse(save, fit):
    x = sparse.random_array((200, 500), density=0.01, format="csr", random_state=0)
    assert not fit(save(x), scale="auto").schema.scale
    x.data[0] = 1e6
    result = fit(save(x), scale="auto")
    assert result.rows.is_sparse
    assert set(result.x.max(axis=0)) == {0, 1}
    np.testing.assert_allclose(result.schema.encode(x).toarray(), result.x, rtol=1e-6)


def test_the_columns_describe_the_encoding_exactly(write, fit, encode):
    path = write(TABLE.to_csv(index=False))
    result = fit(path, scale="auto")
    age, town, seconds = result.schema.inputs
    expected = np.c_[
        (TABLE.age.fillna(age.fill) - age.shift) / age.scale,
        TABLE.town.str.lower().to_numpy()[:, None] == [name.lower() for name in town.categories],
        (TABLE.seconds - seconds.shift) / seconds.scale,
    ]
    assert expected[:, [0, 3]].std(axis=0) == pytest.approx(1)
    assert result.rows.variance == pytest.approx(expected.var())
    in_memory = (TABLE, TABLE.iloc[:, ::-1], pa.Table.from_pandas(TABLE), TABLE.to_numpy()[:, :3])
    for x in (result.x, encode(path, result.schema), *map(result.schema.encode, in_memory)):
        np.testing.assert_allclose(x, expected, atol=1e-5)
        assert (x.dtype, x.flags.c_contiguous, x.flags.writeable) == (np.float32, True, True)


def test_encoding_leaves_the_callers_array_alone_and_checks_it():
    schema, x = Schema([0, 1], 2, shift=(1, 1), scale=(2, 2)), np.full((1, 2), 5, np.float32)
    assert (schema.encode(x).tolist(), x.tolist()) == ([[2, 2]], [[5, 5]])
    for bad, message in (([[1, np.nan]], "NaN"), ([[1, 2, 3]], "3 features"), ([1, 2], "shape")):
        with pytest.raises(DataError, match=message):
            schema.encode(bad)


def test_the_schema_survives_json(write, save, fit):
    for source in (write(TABLE.to_csv(index=False)), save(UNIT)):
        schema = fit(source, scale=True).schema
        assert Schema.from_dict(json.loads(json.dumps(schema.to_dict()))) == schema


def test_the_first_saved_version_stays_readable_and_newer_ones_are_refused():
    saved = {
        "version": 1,
        "classes": ["no", "yes"],
        "num_features": 3,
        "has_header": True,
        "columns": [
            {"name": "age", "kind": "number", "fill": 40.0, "shift": 30.0, "scale": 5.0},
            {"name": "town", "kind": "category", "categories": ["Oslo", "Rome"]},
            {"name": "label", "kind": "label"},
        ],
    }
    schema = Schema.from_dict(saved)
    assert schema.columns[1] == Column("town", "category", categories=("Oslo", "Rome"))
    assert schema.encode(pa.table({"town": ["Rome"], "age": [None]})).tolist() == [[2, 0, 1]]
    assert schema.to_dict() == {**saved, "version": 4}
    with pytest.raises(DataError, match="version 5"):
        Schema.from_dict({**saved, "version": 5})


def test_the_holdout_is_stratified_and_takes_no_part_in_the_schema(save, monkeypatch):
    monkeypatch.setattr("torchsvm.data.sampling._BLOCK_ROWS", 64)
    path = save(np.arange(1001.0)[:, None] ** 2, np.repeat([0, 1, 2], [900, 100, 1]))
    train, held, schema = read_training_data(path, holdout=0.2, scale=True)
    assert np.bincount(train.load().y).tolist() == train.stratum_sizes.tolist() == [720, 80, 1]
    assert held.stratum_sizes.tolist() == [180, 20, 0]
    assert (train.load().x.mean(), train.load().x.std()) == pytest.approx((0, 1), abs=1e-5)
    both = np.r_[train.load().x, held.load().x] * schema.scale + schema.shift
    assert sorted(np.abs(both.ravel()) ** 0.5) == pytest.approx(range(1001), abs=0.3)
    again, other = (read_training_data(path, holdout=0.2, scale=True, seed=s)[2] for s in (0, 1))
    assert again == schema != other
    assert len(read_training_data(path, holdout=0.5, max_holdout_rows=50)[1]) == 50
    assert read_training_data(save(UNIT[:2]), holdout=0.9)[1] is None


def test_memory_is_flat_in_the_number_of_rows(save):
    def peak(rows):
        path = save(np.ones((rows, 2), np.float32))
        tracemalloc.start()
        train, _, schema = read_training_data(path, holdout=0.1)
        assert len(list(islice(shuffled_batches(train, 100, seed=0), 3))) == 3
        assert sum(len(batch.y) for batch in stream(path, schema, True)) == rows
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(600_000) * 1.2 > peak(6_000_000)


def test_importing_the_package_loads_no_heavy_library():
    code = "import sys, torchsvm.data; print({'torch', 'pyarrow', 'sklearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(("scale", "is_scaled"), [("auto", [1, 0, 0, 1]), (True, [1, 1, 1, 1])])
def test_flags_are_standardised_only_on_request(tmp_path, scale, is_scaled):
    rows = [
        f"{100 * i},{i % 2},{'' if i == 3 else int(i < 2)},{i % 3 / 2},{i % 2}" for i in range(9)
    ]
    (tmp_path / "rows.csv").write_text("\n".join(["size,flag,gappy,share,y", *rows]))
    schema = read_training_data(tmp_path / "rows.csv", scale=scale, numeric="size")[2]
    assert [column.scale != 1 for column in schema.inputs] == list(map(bool, is_scaled))
