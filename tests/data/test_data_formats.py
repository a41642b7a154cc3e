"""LIBSVM text, Parquet, arrays and IDX; compression, folders and globs."""

import bz2
import gzip
import io
import lzma
import runpy
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

from torchsvm.data import DataError, read_data, read_training_data, stream

X = np.arange(1, 13, dtype=np.float32).reshape(4, 3) ** 2
Y = [3, 7, 9, 3]


def npy(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


def zipped(data):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("inner", data)
    return out.getvalue()


CONTENTS = {
    "csv": pd.DataFrame(X, columns=list("abc")).assign(label=Y).to_csv(index=False).encode(),
    "svm": "".join(f"{y} 1:{a} 2:{b} 3:{c}\n" for y, (a, b, c) in zip(Y, X, strict=True)).encode(),
    "parquet": pd.DataFrame(X, columns=list("abc")).assign(label=Y).to_parquet(),
    "npy": npy(np.c_[X, Y]),
    "column-major": npy(np.asfortranarray(np.c_[X, Y].astype(">i4"))),
}
COMPRESSORS = {
    "none": bytes,
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "zip": zipped,
}


@pytest.mark.parametrize("compress", COMPRESSORS.values(), ids=COMPRESSORS)
@pytest.mark.parametrize("content", CONTENTS.values(), ids=CONTENTS)
def test_format_and_compression_are_told_from_the_content(content, compress, write, fit, encode):
    path = write(compress(content), "data")
    result = fit(path)
    assert (result.x.tolist(), result.labels) == (X.tolist(), Y)
    assert encode(path, result.schema).tolist() == X.tolist()


@pytest.mark.parametrize(
    "content",
    [gzip.compress(CONTENTS["csv"])[:-12], CONTENTS["parquet"][:-9], CONTENTS["npy"][:-9]],
    ids=["gz", "parquet", "npy"],
)
def test_a_truncated_file_is_refused(content, write, fit):
    with pytest.raises(DataError, match="data cannot be read"):
        fit(write(content, "data"))


def test_folders_globs_and_lists_are_read_in_natural_order(write, fit, tmp_path):
    parts = [
        write("a,b,label\n1,2,x\n", "parts/part-2.csv"),
        write(gzip.compress(b"label;b;a\ny;4;3\n"), "parts/part-10.csv.gz"),
        write("5,6,x\n", "parts/part-11.csv"),
    ]
    for clutter in ("README.md", "_SUCCESS", ".hidden.csv"):
        write("not data", f"parts/{clutter}")
    for source in (tmp_path / "parts", f"{tmp_path}/parts/part-*", parts):
        assert fit(source).x.tolist() == [[1, 2], [3, 4], [5, 6]]


def test_unusable_sources_are_named(write, fit, tmp_path):
    write(CONTENTS["csv"], "both/train.csv")
    write(CONTENTS["csv"], "both/test.csv")
    write(CONTENTS["csv"], "mixed/1.csv")
    write(CONTENTS["svm"], "mixed/2.svm")
    write(npy(X), "ragged/1.npy")
    write(npy(X[:, 1:]), "ragged/2.npy")
    write("", "bare/README")
    for name, message in {
        "absent.csv": "no such file",
        "both": "both training and test files",
        "mixed": "different kinds of file",
        "ragged": "2.npy has 2 columns",
        "bare": "no data files",
    }.items():
        with pytest.raises(DataError, match=message):
            fit(tmp_path / name)


def test_libsvm_extras_are_read(write, fit):
    text = "# note\r\n+1 qid:7 1:2 3:1 # note\r\n-1\r\n\r\n1.0\t3:+.5  2:-1e1 \r\n"
    result = fit(write(text, "data.txt"))
    assert result.x.tolist() == [[2, 0, 1], [0, 0, 0], [0, -10, 0.5]]
    assert result.labels == [1, -1, 1]


def test_a_libsvm_test_file_is_padded_or_cut_to_the_training_width(write, fit, encode):
    schema = fit(write(CONTENTS["svm"], "train.svm")).schema
    assert encode(write("3 1:5\n", "narrow.svm"), schema).tolist() == [[5, 0, 0]]
    assert encode(write("2:5 9:1\n", "wide.svm"), schema).tolist() == [[0, 5, 0]]
    with pytest.raises(DataError, match="line 2: index 0"):
        encode(write("3 1:5\n3 0:5\n", "zero.svm"), schema)


def test_the_index_base_is_fixed_once_by_the_whole_training_input(write, fit, encode, small_blocks):
    result = fit(write("1 1:2\n" * 200 + "2 0:3\n", "train.svm"))
    assert result.x[[0, -1]].tolist() == [[0, 2], [3, 0]]
    assert encode(write("1 1:5\n", "test.svm"), result.schema).tolist() == [[0, 5]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"1 {2**63}:1", "indices from 0 to"),
        ("1 2000000000:1", "indices from 0 to"),
        ("1 -1:1", "indices from 0 to"),
        ("1 1:2 oops", "index:value pairs"),
        ("1 1:2:3", "index:value pairs"),
        ("1 1:", "index:value pairs"),
        ("1 2:1 2:1", "twice"),
        ("1,a 2:1", "numeric labels"),
        ("python 2:1", "numeric labels"),
        ("2:1", "label is missing"),
        ("1 2:nan", "column 2: the value is NaN"),
    ],
)
def test_a_bad_libsvm_line_is_named(line, message, write, fit, small_blocks):
    with pytest.raises(DataError, match=f"data.svm, line 151.*{message}"):
        fit(write("1 1:1\n\n0 2:1\n" * 50 + line + "\n1 1:1\n", "data.svm"))


def test_wide_sparse_input_stays_sparse(tmp_path):
    rng = np.random.default_rng(0)
    cells = np.arange(600) // 3, np.r_[rng.integers(3_000_000, size=599), 2_999_999]
    x, y = sparse.csr_matrix((rng.random(600, np.float32), cells)), np.arange(200) % 2
    dump_svmlight_file(x, y, str(tmp_path / "wide.svm"), zero_based=False)
    sparse.save_npz(tmp_path / "x.npz", x)
    np.save(tmp_path / "y.npy", y)
    used = sparse.hstack([x[:, np.unique(x.indices)], sparse.csr_matrix((200, 1))], format="csr")
    for name in ("wide.svm", "x.npz"):
        train, _, schema = read_training_data(tmp_path / name)
        rows = np.array([150, 3, 3, 199])
        for dataset in (train, read_data(tmp_path / name, schema)):
            assert dataset.is_sparse
            assert abs(dataset.take(rows).x - used[rows]).max() < 1e-7
            assert dataset.take(rows[:0]).x.shape == (0, 601)
        assert train.variance == pytest.approx(used.power(2).mean() - used.mean() ** 2, rel=1e-4)
        assert len(str(schema.to_dict())) < 10_000
        assert abs(schema.encode(x) - used).max() == 0


def test_well_filled_libsvm_text_comes_out_dense(write, fit):
    rows = "".join(
        f"{i % 2} {' '.join(f'{j}:1' for j in range(i + 1, 124, 9))}\n" for i in range(9)
    )
    result = fit(write(rows, "data.svm"))
    assert not result.rows.is_sparse
    assert result.x.sum(axis=0).tolist() == [1] * 123


def test_array_labels_come_from_a_sibling_a_member_or_a_column(tmp_path, fit, encode):
    (tmp_path / "pair").mkdir()
    np.save(tmp_path / "pair/X_train.npy", X.reshape(4, 3, 1))
    np.save(tmp_path / "pair/y_train.npy", np.array(["a", "b", "c", "a"]))
    np.savez_compressed(tmp_path / "both.npz", X, Y)
    np.save(tmp_path / "first.npy", np.c_[Y, X])
    np.save(tmp_path / "new.npy", X)
    assert fit(tmp_path / "pair").labels == ["a", "b", "c", "a"]
    for result in (fit(tmp_path / "both.npz"), fit(tmp_path / "first.npy", target=0)):
        assert (result.x.tolist(), result.labels) == (X.tolist(), Y)
        assert encode(tmp_path / "new.npy", result.schema).tolist() == X.tolist()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.where(X == 25, np.nan, X), "y": Y}, "row 2, column 1: the value is NaN"),
        ({"x": np.where(X == 25, -np.inf, X), "y": Y}, "row 2, column 1: the value is infinite"),
        ({"x": X, "y": [1, np.nan, 0, 1]}, "row 2: the label is missing"),
        ({"x": X, "y": Y[:3]}, "one label for each of 4 rows"),
        ({"x": X[:0], "y": []}, "empty"),
        ({"x": X.astype(object), "y": Y}, "pickled"),
        ({"x": X.astype(complex), "y": Y}, "rows of numbers"),
        ({"x_train": X, "x_test": X}, "'x_train', 'x_test'"),
    ],
)
def test_a_bad_array_is_named(arrays, message, tmp_path, fit):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(DataError, match=message):
        fit(tmp_path / "data.npz")


def test_arrays_and_tables_stand_in_for_each_other_at_the_same_width(write, fit, encode):
    for trained_on in ("svm", "csv"):
        schema = fit(write(CONTENTS[trained_on], "train")).schema
        assert encode(write(npy(X), "new.npy"), schema).tolist() == X.tolist()
        (batch,) = stream(write(CONTENTS["csv"], "new.csv"), schema, True)
        assert (batch.x.tolist(), batch.y.tolist()) == (X.tolist(), [0, 1, 2, 0])
        with pytest.raises(DataError, match=r"has 2 .*, but the training data had 3"):
            encode(write(npy(X[:, :2]), "new.npy"), schema)


def test_idx_images_are_flattened_to_the_unit_range(write, fit, encode):
    pixels = np.arange(0, 240, 20, dtype=np.uint8)
    content = b"\0\0\x08\x03" + np.array([3, 2, 2], ">u4").tobytes() + pixels.tobytes()
    images = write(gzip.compress(content), "train-images-idx3-ubyte.gz")
    with pytest.raises(DataError, match="labels-idx1-ubyte"):
        fit(images)
    write(gzip.compress(b"\0\0\x08\x01\0\0\0\x03\x05\x00\x05"), "train-labels-idx1-ubyte.gz")
    result = fit(images, scale="auto")
    np.testing.assert_allclose(result.x, pixels.reshape(3, 4) / 255, rtol=1e-6)
    assert result.labels == [5, 0, 5]
    assert (encode(write(content, "new-images-idx3-ubyte"), result.schema) == result.x).all()


def test_parquet_types(tmp_path, fit):
    table = pd.DataFrame(
        {
            "count": pd.array([1, None, 3], "Int64"),
            "flag": [True, False, True],
            "kind": pd.Categorical(["7", "8", "7"]),
            "when": pd.to_datetime(["1970-01-02", "1970-01-03", "1970-01-04"], utc=True),
            "vector": [[0.5, 1.0], [1.5, 2.0], [2.5, 3.0]],
            "blob": [b"\xff", b"", b"a"],
            "label": [True, False, True],
        },
        index=[5, 9, 2],
    )
    table.to_parquet(tmp_path / "data.parquet")
    result = fit(tmp_path / "data.parquet")
    assert result.schema.feature_names == [
        *("count", "flag=False", "flag=True", "kind=7", "kind=8", "when", "vector[0]", "vector[1]")
    ]
    assert result.x[1].tolist() == [2, 1, 0, 0, 1, 2, 1.5, 2]
    assert result.schema.classes == [False, True]
    assert (result.schema.encode(table) == result.x).all()


@pytest.mark.parametrize("name", ["csv", "parquet", "npy", "libsvm"])
def test_the_large_task_is_the_same_in_every_format(name, tmp_path, fit):
    task = runpy.run_path(str(Path(__file__).parents[2] / "scripts/make_large_task.py"))
    x, y = task["draw"](4000, seed=3)
    (tmp_path / "parts").mkdir()
    task["WRITERS"][name](tmp_path / "parts/part-0", x, y)
    result = fit(tmp_path / "parts", scale="auto")
    assert (result.x == x).all()
    assert (task["best_labels"](result.x) == result.labels).mean() == pytest.approx(0.95, abs=0.01)
