"""Cells and columns that are easy to misread: missing labels, identifiers, units and times."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from torchsvm.data import DataError, Schema, read_data, stream

RNG = np.random.default_rng(0)
ROWS = np.arange(60)


def table(name, cells, position=0):
    frame = pd.DataFrame({"z": np.arange(len(cells)) % 7, "label": np.arange(len(cells)) % 2})
    frame.insert(position, name, cells)
    return frame.to_csv(index=False)


@pytest.mark.parametrize("classes", [("no", "yes"), (0, 1)])
@pytest.mark.parametrize("word", ["NA", "n/a", "NULL", "#N/A", "-999", "", "?"])
def test_a_missing_label_is_refused_dropped_or_kept(word, classes, write, fit):
    path = write("x,label\n1,{0}\n9,{2}\n3,{1}\n5,{0}\n".format(*classes, word))
    with pytest.raises(DataError, match=r"line 3: the label is missing.*`missing_labels`"):
        fit(path, missing=[-999])
    dropped = fit(path, missing=[-999], missing_labels="drop")
    assert (dropped.x.ravel().tolist(), dropped.schema.classes) == ([1, 3, 5], list(classes))
    assert dropped.schema.columns[0].fill == 3
    assert "missing in 1 rows" in dropped.schema.describe()
    assert read_data(path, dropped.schema).load().y.tolist() == [0, 1, 0]
    assert len(next(stream(path, dropped.schema, labels=False)).x) == 4
    if word not in "?":
        kept = fit(path, missing=[-999], missing_labels="keep")
        assert str(kept.labels[1]) == word
        assert read_data(path, kept.schema).load().y.min() == 0


def test_arrays_drop_missing_labels_too(tmp_path, fit):
    np.savez(tmp_path / "a.npz", x=np.eye(3), y=[0, np.nan, 1])
    assert fit(tmp_path / "a.npz", missing_labels="drop").x.tolist() == [[1, 0, 0], [0, 0, 1]]


def test_dropping_every_row_is_an_error(write, fit):
    with pytest.raises(DataError, match="every label is missing"):
        fit(write("x,label\n1,NA\n2,NA\n"), missing_labels="drop")


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("Patient No", ROWS + 1, "ignored"),
        ("Patient No", ROWS + 2001, "ignored"),
        ("caseNumber", 1000 + RNG.integers(1, 90, 60).cumsum(), "ignored"),
        ("Subject", ROWS // 2, "ignored"),
        ("Nr.", RNG.permutation(60), "ignored"),
        ("Probe", np.delete(np.arange(500, 563), [5, 6, 40]), "ignored"),
        ("Probe", 900 - ROWS, "ignored"),
        ("Probe", np.where(ROWS == 7, np.nan, ROWS), "ignored"),
        ("year", ROWS + 1950, "number"),
        ("Jahr", ROWS + 1950, "number"),
        ("week_no", ROWS, "number"),
        ("logged", ROWS + 1_700_000_000, "number"),
        ("logged", 60_000 * ROWS + 1_700_000_000_000, "number"),
        ("income", np.sort(RNG.choice(10**5, 60, replace=False)), "number"),
        ("pulse", np.sort(RNG.integers(50, 110, 60)), "number"),
        ("width", np.sort(RNG.random(60)), "number"),
        ("Reynolds number", RNG.choice(10**5, 60, replace=False), "number"),
    ],
)
def test_identifiers_are_told_from_measurements(name, cells, kind, position, write, fit):
    path = write(table(name, cells, position))
    assert fit(path).kinds[name] == kind
    assert fit(path, numeric=[name]).kinds[name] == "number"


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["18:36", "6:30", "", "00:00:36"], [18.6, 6.5, 8.37, 0.01]),
        (["6:36 PM", "12:30 am", "12:00 p.m."], [18.6, 0.5, 12]),
        (["20.5 kg", "21kg", "NA", "-2.5 KG"], [20.5, 21, 13, -2.5]),
        (["1,5 °C", "20,25 °C"], [1.5, 20.25]),
        (["1 year", "12 years"], [1, 12]),
        (["1,200.5 km/h", "3 km/h"], [1200.5, 3]),
        (["USD 12.5", "USD 3"], [12.5, 3]),
    ],
)
def test_times_and_units_are_numbers(cells, values, write, fit, encode):
    path = write(table("x", cells))
    result = fit(path)
    for x in (result.x, encode(path, Schema.from_dict(result.schema.to_dict()))):
        assert x[:, 0] == pytest.approx(values)


@pytest.mark.parametrize(
    ("usual", "odd"),
    [("{} kg", "44.5 lb"), ("{} mW", "2 MW"), ("${}", "€4"), ("{}k", "800"), ("{} m", "3 ms")],
)
def test_units_are_never_mixed(usual, odd, write, fit, encode):
    cells = [usual.format(row + 0.5) for row in ROWS]
    mixed = write(table("x", [*cells, odd]), "mixed.csv")
    message = r"line 62, column 'x': .* is not in"
    with pytest.raises(DataError, match=message):
        fit(mixed)
    with pytest.raises(DataError, match=message):
        encode(mixed, fit(write(table("x", cells))).schema)


@pytest.mark.parametrize(
    "cells",
    [
        ["3G", "4G", "5G"],
        ["1st", "2nd", "3rd"],
        [f"{row}{seat}" for row in range(1, 10) for seat in "AB"],
        ["< 1 year", "10+ years", *(f"{years} years" for years in range(2, 10))],
    ],
)
def test_codes_that_start_with_digits_stay_categories(cells, write, fit):
    assert fit(write(table("x", cells * 4))).kinds["x"] == "category"


def test_stray_numbers_among_words_are_named(write, fit):
    path = write(table("flag", ["yes", "no"] * 20 + ["4", "5.2", "8.0"]))
    with pytest.raises(DataError, match=r"line 42, column 'flag'.*numbers: '4', '5.2', '8.0'"):
        fit(path)


def test_columns_and_missing_values_can_be_given_as_numbers(write, fit):
    path = write("7,-999.0,a\n8,2,b\n9,4,a\n")
    assert fit(path, ignore=[0], missing=[-999]).x.tolist() == [[3], [2], [4]]
    assert fit(path, ignore=0).x.shape == (3, 1)


def test_a_column_that_is_wholly_empty_later_is_said(write, fit, encode, caplog, small_blocks):
    schema = fit(write("x,town,z,label\n" + "1,Oslo,2,a\n2,Rome,3,b\n" * 2)).schema
    encode(write("x,town,z\n" + ",,2\n" * 200 + "1,Oslo,2\n", "late.csv"), schema)
    assert not caplog.text
    encode(write("x,town,z\n" + ",NA,2\n" * 200, "new.csv"), schema)
    assert caplog.text.count("new.csv has no values in 'x', 'town':") == 1


def test_unused_sparse_columns_keep_their_part_in_distances(write, fit, encode):
    last = 1 << 26
    result = fit(write(f"1 5:1 {last}:2\n0 9:3\n", "a.svm"))
    assert result.x.tolist() == [[1, 0, 2, 0], [0, 3, 0, 0]]
    schema = Schema.from_dict(result.schema.to_dict())
    later = write(f"1 2:3 9:1 77:4 {last}:6\n1\n", "b.svm")
    assert encode(later, schema).tolist() == [[0, 1, 6, 5], [0, 0, 0, 0]]
    row = sparse.csr_array(([7.0], ([0], [last - 1])), (1, last))
    assert schema.encode(row).toarray().tolist() == [[0, 0, 7, 0]]
    assert fit(write(f"1 5:4 {last}:2\n0 9:3\n", "a.svm"), scale=True).x.max(0).tolist() == [
        1,
        1,
        1,
        0,
    ]
