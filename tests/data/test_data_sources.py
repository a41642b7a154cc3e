"""Workbooks, ARFF, partitioned Parquet, pipes, and text as other programs write it."""

import datetime
import gzip
import io
import os
import pickle
import threading
import tracemalloc
from types import SimpleNamespace

import numpy as np
import openpyxl
import pandas as pd
import pytest

from torchsvm.data import Column, DataError, Schema, read_training_data, stream

CLEAN = "x,z,label\n1.5,2,no\n2.5,7,yes\n3.5,4,no\n4.5,1,yes\n"
X, LABELS = [[1.5, 2], [2.5, 7], [3.5, 4], [4.5, 1]], ["no", "yes"] * 2
FRAME = pd.read_csv(io.StringIO(CLEAN))
HEADER, *LINES = CLEAN.splitlines(keepends=True)
TOP, BOTTOM = "".join(LINES[:2]), "".join(LINES[2:])
WRITTEN = {
    "marks on every line": "".join("\ufeff" + line for line in (HEADER, *LINES)),
    "marks before quotes": '\ufeff"x",z,label\n'
    + "".join(f'\ufeff"{x[:3]}"{x[3:]}' for x in LINES),
    "R": '"x" "z" "label"\n'
    + "".join(f'"{9 - i}" {x}' for i, x in enumerate(LINES)).replace(",", " "),
    "R, unquoted": HEADER + "".join(f"{i},{x}" for i, x in enumerate(LINES, 1)),
    "R, named rows": HEADER + "".join(f"car{i},{x}" for i, x in enumerate(LINES)),
    "pandas twice": pd.read_csv(io.StringIO(FRAME.to_csv())).to_csv(),
    "starts like Parquet": CLEAN.replace("x", "PAR1"),
    "starts like bzip2": CLEAN.replace("x", "BZh9"),
    "two sections": f"North,,\n{HEADER}{TOP},,\nSouth site,,\n{HEADER}{BOTTOM}",
    "sections with totals": f"North\n{HEADER}{TOP}Total,9,\n\nSouth\nin May\n{HEADER}{BOTTOM}",
    "joined from pandas": FRAME[:2].to_csv() + FRAME[2:].to_csv(),
}


@pytest.mark.parametrize("text", WRITTEN.values(), ids=WRITTEN)
def test_text_from_other_programs_reads_like_the_clean_file(text, write, fit, encode):
    result = fit(write(text, "data.txt"))
    assert (result.x.tolist(), result.labels) == (X, LABELS)
    assert encode(write(text, "data.txt"), result.schema).tolist() == X


def test_marks_before_labels_make_no_more_classes(write, fit):
    assert fit(write("\ufeffno,1\n\ufeffyes,2\n\ufeffno,4\n"), target=0).labels == LABELS[:3]


def test_a_title_without_a_header_below_it_is_named(write, fit):
    with pytest.raises(DataError, match=r"line 4.*'South site' is a title"):
        fit(write(f"{HEADER}{TOP}South site\n{BOTTOM * 3}"))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_the_encoding_is_remembered_and_spares_utf8(encoding, write, fit, encode):
    text = "town,label\n" + "Zürich,a\nOslo,b\n" * 2
    result = fit(write(text.encode(encoding)), encoding=encoding)
    schema = Schema.from_dict(result.schema.to_dict())
    for later in (encoding, "utf-8"):
        for options in ({}, {"encoding": encoding}):
            x = encode(write(text.encode(later), "new.csv"), schema, **options)
            assert x.tolist() == [[0, 1], [1, 0]] * 2


def test_a_version_1_schema_encodes_as_it_did(write):
    columns = [{"name": "0", "kind": "label"}, {"name": "1", "kind": "number"}]
    classes = ["no", "\ufeffno"]
    schema = Schema.from_dict(
        {"version": 1, "classes": classes, "num_features": 1, "columns": columns}
    )
    for item in (schema, *schema.columns):  # a pickle of that time lacks the newer fields
        for name in ("encoding", "missing_labels", "input_width", "used_columns", "unit"):
            vars(item).pop(name, None)
    schema = pickle.loads(pickle.dumps(schema))
    assert schema.columns[1] == Column("1", "number")
    (batch,) = stream(write("\ufeffno,1\n\ufeffno,2\nNA,3\n"), schema, labels=True)
    assert (batch.x.tolist(), batch.y.tolist()) == ([[1], [2], [3]], [0, 1, -1])


@pytest.mark.parametrize("name", ["data.csv", "data.svm"])
def test_an_overlong_line_is_refused_before_it_is_read(name, write, fit, monkeypatch, small_blocks):
    monkeypatch.setattr("torchsvm.data.readers.text.LONGEST_LINE", 10_000)
    path = write(b"1 1:1\n" * 2 + b"1" * 20_000_000, name)
    tracemalloc.start()
    with pytest.raises(DataError, match="line 3: a line may have at most"):
        fit(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000
    assert len(fit(write((HEADER + TOP * 2000).replace("\n", "\r"), "mac.csv")).x) == 4000


def test_memory_follows_the_sparse_columns_in_use(write):
    text = "".join(f"{row % 2} {row + 1}:1 {1 << 26}:9\n" for row in range(1000))
    train, _, schema = read_training_data(write(text, "a.svm"), scale=True)
    assert train.num_features == len(schema.scale) == len(schema.feature_names) == 1002


def test_standard_input_is_streamed(write, fit, encode, monkeypatch):
    schema = fit(write(CLEAN)).schema

    def piped(data, source="-"):
        monkeypatch.setattr("sys.stdin", SimpleNamespace(buffer=io.BytesIO(data)))
        return encode([source], schema).tolist()

    for data in (CLEAN.encode(), gzip.compress(CLEAN.encode()), FRAME.to_parquet()):
        assert piped(data) == piped(data, "/dev/stdin") == X
    with pytest.raises(DataError, match=r"^standard input, line 2: expected 3"):
        piped((HEADER + "1,2\n" + TOP * 3).encode())
    with pytest.raises(DataError, match="no rows in 'standard input'"):
        piped(b"")
    with pytest.raises(DataError, match="cannot be read twice"):
        fit("-")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
def test_a_named_pipe_is_streamed(tmp_path, write, fit, encode):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[CLEAN], daemon=True).start()
    assert encode(pipe, fit(write(CLEAN)).schema).tolist() == X


def test_partition_folders_are_columns(tmp_path, fit, encode):
    folder = tmp_path / "run=1" / "table"
    frame = FRAME.assign(town=["New York", "A/B", "A/B", None])
    frame.to_parquet(folder, partition_cols=["label", "town"])
    result = fit(folder)
    assert result.schema.feature_names == ["x", "z", "town=A/B", "town=New York"]
    expected = [[1.5, 2, 0, 1], [2.5, 7, 1, 0], [3.5, 4, 1, 0], [4.5, 1, 0, 0]]
    assert sorted(zip(result.x.tolist(), result.labels, strict=True)) == list(
        zip(expected, LABELS, strict=True)
    )
    assert encode(folder / "label=no" / "town=A%2FB", result.schema).tolist() == [expected[2]]


def test_a_pandas_index_is_no_feature_unless_it_is_named(tmp_path, fit, encode):
    FRAME.set_index(pd.Index([5, 3, 9, 1], name="visit")).to_parquet(path := tmp_path / "a.parquet")
    assert fit(path).x.tolist() == X
    assert encode(path, fit(path, numeric=["visit"]).schema)[:, 2].tolist() == [5, 3, 9, 1]


def test_a_missing_vector_is_filled(tmp_path, fit, encode, monkeypatch):
    monkeypatch.setattr("torchsvm.data.readers.parquet.CHUNK_VALUES", 1)
    monkeypatch.setattr("torchsvm.data.readers.parquet._FEWEST_ROWS", 2)
    frame = pd.DataFrame({"v": [None, None, [1.0, 2], None, [3.0, 6], []], "label": [0, 1] * 3})
    frame.to_parquet(tmp_path / "a.parquet")
    frame[:2].to_parquet(tmp_path / "none.parquet")
    result = fit(tmp_path / "a.parquet")
    expected = [[2, 4], [2, 4], [1, 2], [2, 4], [3, 6], [2, 4]]
    assert result.x.tolist() == result.schema.encode(frame).tolist() == expected
    assert encode(tmp_path / "none.parquet", result.schema).tolist() == expected[:2]


ARFF = """% a comment
@RELATION visits
@attribute\t'the size'\tINTEGER
@attribute ward {7, 'a b'}
@attribute seen date "yyyy-MM-dd"
@attribute outcome {no,yes}
@data
"""


@pytest.mark.parametrize(
    "rows",
    [
        "1.5,7,1970-01-02,no\n% note\n?, 'a b', 1970-01-03, yes\n0,7,1970-01-04,no\n",
        "{0 1.5, 2 1970-01-02}\n{0 ?, 1 'a b', 2 1970-01-03, 3 yes}\n{2 1970-01-04}\n",
    ],
)
def test_arff_follows_its_declarations(rows, write, fit):
    result = fit(write(gzip.compress((ARFF + rows).encode()), "a.arff.gz"))
    assert result.x.tolist() == [[1.5, 1, 0, 1], [0.75, 0, 1, 2], [0, 1, 0, 3]]
    assert result.labels == LABELS[:3]


@pytest.mark.parametrize("row", ["1,8,?,no", "1,7,100%", "one,7,?,no", "{9 1}", "1,7,?,?"])
def test_a_faulty_arff_row_is_named(row, write, fit):
    with pytest.raises(DataError, match=r"a\.arff, line 9"):
        fit(write(f"{ARFF}1,7,?,no\n{row}\n", "a.arff"))


def test_wide_sparse_arff_stays_sparse(write, fit, encode):
    words = "".join(f"@attribute w{i} {'{0,1}' if i % 2 else 'real'}\n" for i in range(2000))
    head = f"@relation r\n@attribute topic {{a,b}}\n{words}@data\n"
    path = write(head + "{1 2.5, 2000 1}\n{0 b, 2 1}\n{}\n", "a.arff")
    result = fit(path, target="topic")
    assert (result.rows.is_sparse, result.labels) == (True, ["a", "b", "a"])
    assert (result.x[:, [0, 1, -1]].tolist(), result.x.sum()) == (
        [[2.5, 0, 1], [0, 1, 0], [0] * 3],
        4.5,
    )
    assert (encode(path, result.schema) == result.x).all()
    dense = write(head + "?,2.5," + "0," * 1998 + "1\n", "b.arff")
    assert (encode(dense, result.schema) == result.x[:1]).all()


@pytest.fixture
def workbook(tmp_path):
    def workbook(**sheets):
        book = openpyxl.Workbook()
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return workbook


def test_a_workbook_reads_like_its_table(workbook, fit):
    rows = [
        [],
        [None, "Report"],
        [None, "x", "day", "at", "town", "label"],
        [None, 1.234, datetime.date(1970, 3, 1), datetime.time(6, 30), "'t Zand", 0],
        [None, "#DIV/0!", datetime.datetime(1970, 3, 2, 12), datetime.time(18), "a,\nb", 1],
        [None, 1.234, None, None, "'t Zand", 1],
    ]
    result = fit(workbook(notes=[["Read me"], ["first"]], data=rows))
    expected = [[1.234, 59, 6.5, 1, 0], [1.234, 60.5, 18, 0, 1], [1.234, 59.75, 12.25, 1, 0]]
    np.testing.assert_allclose(result.x, expected, rtol=1e-6)
    assert result.labels == [0, 1, 1]
    with pytest.raises(DataError, match=r"book\.xlsx, line 7: the label is missing"):
        fit(workbook(data=[*rows, [None, 2]]))


def test_among_several_sheets_of_data_one_must_be_named(workbook, write, fit):
    rows = [list(FRAME), *FRAME.to_numpy().tolist()]
    path = workbook(north=rows[:3], south=rows)
    with pytest.raises(DataError, match="`sheet` to one of 'north', 'south'"):
        fit(path)
    assert fit(path, sheet="south").x.tolist() == X
    with pytest.raises(DataError, match="no sheet 'east'"):
        fit(path, sheet="east")
    with pytest.raises(DataError, match=r"cut\.xlsx"):
        fit(write(path.read_bytes()[:900], "cut.xlsx"))
