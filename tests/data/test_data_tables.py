"""Tables as people save them."""

import csv
import io
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from torchsvm.data import DataError, read_data, stream

CLEAN = """\
size,price,town,label
1.5,1200.25,New York,cat
-2.5,13000,"Rome, IT",dog
,14,New York,cat
4,15.5,"Rome, IT",dog
"""
X = [[1.5, 1200.25, 1, 0], [-2.5, 13000, 0, 1], [1, 14, 1, 0], [4, 15.5, 0, 1]]
LABELS = ["cat", "dog", "cat", "dog"]
HEADER, BODY = CLEAN.split("\n", 1)


def saved(text=CLEAN, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(csv.reader(io.StringIO(text)))
    return out.getvalue()


GERMAN = saved(delimiter=";").replace(".", ",")
RESAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "semicolons": saved(delimiter=";"),
    "tabs": saved(delimiter="\t"),
    "bars": saved(delimiter="|"),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "spaces": saved(delimiter=" ", quoting=csv.QUOTE_ALL),
    "single quotes": saved(quotechar="'"),
    "spaces after separators": re.sub(r",(?! )", ", ", CLEAN),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1200,", "1.200,").replace("13000", "13.000"),
    "thousands spaces": GERMAN.replace("13000", "13\xa0000"),
    "thousands commas": CLEAN.replace("13000", '"13,000"'),
    "currency and brackets": CLEAN.replace("-2.5", "(2.5)").replace("13000", "$13000"),
    "typographic minus": CLEAN.replace("-2.5", "\N{MINUS SIGN}2.5"),
    "missing as a word": CLEAN.replace("\n,14", "\nn/a,14"),
    "separator line": "sep=;\n" + saved(delimiter=";"),
    "title": "Sales report\n\n" + CLEAN,
    "padded title": "Sales report,,,\n,,,\n" + CLEAN,
    "export details": "# Exported: 2024-01-01\nRows,4\n" + CLEAN,
    "group names": "Values,,Details,\n" + CLEAN,
    "commented header": "# " + CLEAN,
    "units": f"{HEADER}\ncm,EUR,,\n{BODY}",
    "two files joined": CLEAN.replace("dog\n,", f"dog\n{HEADER}\n,"),
    "total": CLEAN + "Total,14229.75,,\n",
    "empty rows": CLEAN.replace("cat\n", "cat\n\n  \n", 1) + "\n",
    "rows of separators": CLEAN + ",,,\n,,,\n",
    "letter case": CLEAN.replace("size", "SIZE ").replace("14,New York,cat", "14,new  york,cat"),
}


@pytest.mark.parametrize("text", RESAVED.values(), ids=RESAVED)
def test_a_resaved_table_reads_like_the_clean_one(text, write, fit, encode):
    for target in ("label", None):
        result = fit(write(text), target=target)
        assert (result.x.tolist(), result.labels) == (X, LABELS)
    assert encode(write(text), fit(write(CLEAN, "clean.csv")).schema).tolist() == X


@pytest.mark.parametrize(
    "text",
    [
        BODY,
        GERMAN.split("\n", 1)[1],
        "Sales report\n" + BODY,
        "Sales report,,,\n" + BODY,
        BODY.replace("\n", ",\n"),
    ],
)
def test_without_a_header_the_labels_are_last_and_columns_match_by_position(
    text, write, fit, encode
):
    result = fit(write(text))
    assert (result.x.tolist(), result.labels) == (X, LABELS)
    assert "no header" in result.schema.describe()
    assert encode(write("1.5,1200.25,New York\n", "new.csv"), result.schema).tolist() == X[:1]
    assert encode(write(text), fit(write(CLEAN, "clean.csv")).schema).tolist() == X


@pytest.mark.parametrize(
    "text",
    [
        "1,5;2,5;a\n3,5;4,5;b\n",
        "1,5\t2,5\ta\n3,5\t4,5\tb\n",
        "  1.5   2.5 a\n  3.5   4.5 b\n",
        "400,410,label\n1.5,2.5,a\n3.5,4.5,b\n",
        "1,2,class\n1.5,2.5,a\n3.5,4.5,b\n",
    ],
)
def test_tiny_tables(text, write, fit):
    assert fit(write(text), target="class" if "class" in text else None).x.tolist() == [
        [1.5, 2.5],
        [3.5, 4.5],
    ]


def test_the_header_that_pandas_gives_unnamed_columns_is_not_a_row(write, fit):
    assert fit(write("0,1,2,3\n5,6,7,0\n8,9,4,1\n"), target=3).labels == [0, 1]


def test_a_code_among_numbers_does_not_make_the_first_row_a_header(write, fit):
    assert fit(write("A/5,1.5,a\n113,2.5,b\n114,3.5,a\n115,1,b\n")).labels == list("abab")


def test_decimal_commas_are_read_alike_in_every_block(write, fit, small_blocks):
    rows = "x;label\n" + "1,5;0,5\n2;1\n" * 100 + ";\n1.234;0,5\n2;1,0\n"
    result = fit(write(rows))
    assert (result.x[-2, 0], result.schema.classes) == (1234, [0.5, 1])
    with pytest.raises(DataError, match=r"line 202.*`decimal`"):
        fit(write("x;label\n" + "1;a\n2;b\n" * 100 + "1.234;a\n"))


@pytest.mark.parametrize("header", ["", "cap,smell,kind\n"])
def test_a_table_of_words_keeps_its_first_row(header, write, fit, encode):
    result = fit(write(header + "flat,none,e\nbell,foul,p\nflat,foul,p\nbell,none,e\n"), target=-1)
    assert result.labels == ["e", "p", "p", "e"]
    assert len(encode(write(header + "flat,none,e\nbell,foul,p\n", "new.csv"), result.schema)) == 2


@pytest.mark.parametrize("target", [0, "0", -3])
def test_the_target_can_be_a_position(target, write, fit):
    assert fit(write("a,1,2\nb,3,4\n"), target=target).labels == ["a", "b"]


@pytest.mark.parametrize(
    "text",
    [
        "town,price,size\nNew York,1200.25,1.5\n",
        "size,price,remark,town,label\n1.5,1200.25,hello,New York,\n",
        "Town,_PRICE,size\nnew york.,1200.25,1.5\n",
    ],
)
def test_prediction_columns_are_matched_by_name(text, write, fit, encode):
    assert encode(write(text, "new.csv"), fit(write(CLEAN)).schema).tolist() == X[:1]


def test_unseen_categories_are_all_zero_and_unseen_labels_are_minus_one(write, fit, caplog):
    schema = fit(write(CLEAN)).schema
    path = write(f"{HEADER}\n1,2,Oslo,bird\n1,2,,DOG\n", "new.csv")
    for batch in (*stream(path, schema, True), read_data(path, schema).load()):
        assert (batch.x.tolist(), batch.y.tolist()) == ([[1, 2, 0, 0]] * 2, [-1, 1])
    assert read_data(path, schema).stratum_sizes.tolist() == [0, 1]
    assert "column 'town': unknown categories, such as 'Oslo'" in caplog.text


def test_a_blank_last_column_is_not_guessed_at_when_it_would_shift_the_others(write, fit, encode):
    schema = fit(write("a,1,2\nb,3,4\n"), target=0).schema
    with pytest.raises(DataError, match="the last column is empty"):
        encode(write("1,2,\n", "new.csv"), schema)


@pytest.mark.parametrize(
    ("written", "classes"),
    [
        ("9 3 7 3", [3, 7, 9]),
        ("+1 -1 1.0", [-1, 1]),
        ("0.5 1 0.5 1", [0.5, 1.0]),
        ("007 010", ["007", "010"]),
        ("+ - none", ["+", "-", "none"]),
        ("1 other 2", ["1", "2", "other"]),
        ("Yes yes Yes yes. No NO No", ["No", "Yes"]),
        ("a A a A", ["A", "a"]),
        ("y y y y y Y n", ["n", "y"]),
        ("9007199254740993 1", [1, 9007199254740993]),
    ],
)
def test_labels_come_back_as_given(written, classes, write, fit):
    rows = "".join(f"{i % 2},{label}\n" for i, label in enumerate(written.split()))
    found = fit(write("x,label\n" + rows)).schema.classes
    assert [(value, type(value)) for value in found] == [(value, type(value)) for value in classes]


def test_identifiers_free_text_and_empty_columns_are_ignored_unless_asked_for(write, fit):
    rows = [f"{i},{i * 7 % 50},Person {i},,same,{i % 3},{i % 5},{i % 2}" for i in range(50)]
    path = write("\n".join([",UserId,name,blank,fixed,floor,paid,label", *rows]))
    used = [name for name, kind in fit(path).kinds.items() if kind != "ignored"]
    assert used == ["floor", "paid", "label"]
    told = fit(path, numeric=["userid"], categorical=["name", "floor"], ignore="paid")
    assert [(c.name, c.width) for c in told.schema.inputs] == [
        ("UserId", 1),
        ("name", 50),
        ("floor", 3),
    ]


def test_only_the_commonest_categories_get_a_feature(write, fit):
    rows = [f"town{i},{i % 2}" for i in range(150) for _ in range(4 if i >= 50 else 3)]
    result = fit(write("\n".join(["town,label", *rows])))
    assert set(result.schema.columns[0].categories) == {f"town{i}" for i in range(50, 150)}
    assert result.x.sum() == 400
    assert "50 rarer values" in result.schema.describe()


def test_the_whole_input_decides_not_its_first_rows(write, fit, small_blocks):
    rows = ["1,,red,a"] * 300 + ['"1,200.5",left,blue,b', "1.5,right,red,c"]
    result = fit(write("\n".join(["x,side,colour,label", *rows])))
    assert result.schema.classes == ["a", "b", "c"]
    assert result.x[-2:].tolist() == [[1200.5, 1, 0, 1, 0], [1.5, 0, 1, 0, 1]]


def test_the_users_words_for_missing_are_kept_in_the_schema(write, fit, encode):
    result = fit(write("x,label\n-999,a\n2,b\nabsent,a\n4,b\n"), missing=["-999", "absent"])
    assert result.x.ravel().tolist() == [3, 2, 3, 4]
    assert encode(write("x\n-999\n", "new.csv"), result.schema).tolist() == [[3]]


@pytest.mark.parametrize(
    "written",
    [
        ("1970-01-02", "1970-01-31 12:00:00"),
        ("1970-01-02T01:00+01:00", "1970-01-31T12:00Z"),
        ("02/01/1970", "31/01/1970 12:00"),
        ("1/2/1970", "1/31/1970 12:00 PM"),
        ("02.01.1970", "31.01.1970 12:00"),
        ("2 Jan 1970", "31 Jan 1970 12:00"),
    ],
)
def test_dates_become_days_since_1970(written, write, fit):
    result = fit(write("when,label\n{},a\n{},b\n".format(*written)))
    assert result.x.ravel().tolist() == [1, 30.5]


def test_ambiguous_dates_need_an_option_which_the_schema_remembers(write, fit, encode):
    path = write("when,label\n02/01/1970,a\n03/01/1970,b\n")
    with pytest.raises(DataError, match=r"'when': '02/01/1970'.*date_format"):
        fit(path)
    assert encode(path, fit(path, date_format="%d/%m/%Y").schema).tolist() == [[1], [2]]


@pytest.mark.parametrize(
    ("text", "decimal"),
    [("x;label\n1,234;a\n2;b\n", "."), ("x;label\n1.234;a\n2;b\n", ",")],
)
def test_an_ambiguous_number_needs_an_option(text, decimal, write, fit):
    with pytest.raises(DataError, match=r"line 2, column 'x'.*`decimal`"):
        fit(write(text))
    assert fit(write(text), decimal=decimal).x.tolist() == [[1234], [2]]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_need_an_option(encoding, write, fit):
    path = write(CLEAN.replace("dog", "bête").encode(encoding))
    with pytest.raises(DataError, match=r"line \d.*`encoding`"):
        fit(path)
    assert fit(path, encoding=encoding).schema.classes == ["bête", "cat"]


ROWS = "x,z,label\n" + "1.5,2,a\n\n2.5,3,b\n" * 100  # the next line is 302


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        (HEADER, "empty"),
        ("a,b\n1,x\n2,z\n", r"set `target`.*'a', 'b'"),
        ("x,label\n1,a\n2,a\n", "only one class, 'a'"),
        ("x,x,label\n1,2,a\n3,4,b\n", "two columns named 'x'"),
        ("x,label\n1,2,a\n3,4,b\n5,6,a\n", "line 1: the header has 2 fields"),
        ("name,label\nAnn,a\nBob,b\nCy,a\n", "no usable columns"),
        ("x,label\n" + "".join(f"1,{i + 10}\n" for i in range(40)), "40 distinct values"),
        ("x,label\n1.5,a\nabout 2,b\n2.5,a\n", "line 3, column 'x': 'about 2' is not a number"),
        (ROWS + "oops,1,a\n", "line 302, column 'x': 'oops' is not a number"),
        (ROWS + "1,inf,a\n", "line 302, column 'z': the value is infinite"),
        (ROWS + "1,1e40,a\n", "line 302, column 'z': the value is too large"),
        (ROWS + "1,2,\n", "line 302: the label is missing"),
        (ROWS + "1,2\n", "line 302: expected 3 fields separated by ',', but found 2"),
        (ROWS + '1,2,"a\n1,2,b\n', "line 302: a quoted field is not closed"),
    ],
)
def test_mistakes_are_named(text, message, write, fit, small_blocks):
    with pytest.raises(DataError, match=message) as error:
        fit(write(text))
    assert "data.csv" in str(error.value)


def test_mistakes_against_the_training_columns_are_named(write, fit, encode):
    with pytest.raises(DataError, match=r"no column 'kind'.*'size', 'price', 'town', 'label'"):
        fit(write(CLEAN), target="kind")
    schema = fit(write(CLEAN)).schema
    with pytest.raises(DataError, match="lacks the column 'price'"):
        encode(write("size,town\n1,Oslo\n", "new.csv"), schema)
    with pytest.raises(DataError, match="has 2 columns, but the training data had 3"):
        encode(write("1,2\n", "new.csv"), schema)
    with pytest.raises(DataError, match="lacks the label column 'label'"):
        read_data(write("size,price,town\n1,2,Oslo\n", "new.csv"), schema)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(st.floats(-1e6, 1e6, width=32), st.text("ab ,;\t\n\"'", max_size=8)),
        min_size=4,
        max_size=60,
    ),
    st.sampled_from(",;\t"),
)
def test_what_pandas_writes_is_read_back(write, fit, small_blocks, rows, separator):
    table = pd.DataFrame(rows, columns=["x", "remark"]).assign(label=np.arange(len(rows)) % 2)
    path = write(table.to_csv(sep=separator, index=False))
    result = fit(path, ignore=["remark"], numeric=["x"], decimal=".")
    np.testing.assert_allclose(result.x.ravel(), table.x, rtol=1e-6, atol=1e-30)
    assert result.labels == table.label.tolist()
