import pyarrow as pa
import pyarrow.parquet
import pytest

from torchsvm.data import DataError, Schema


def test_percent_is_checked_like_a_unit(fit, encode, write):
    percent = fit(write("v,label\n14.2%,a\n0,b\n9%,b\n")).schema
    plain = fit(write("v,label\n14.2,a\n9,b\n", "plain.csv")).schema
    assert encode(write("v\n14 %\n0\n"), percent)[:, 0] == pytest.approx([0.14, 0])
    for schema, cell in [(percent, "14"), (percent, "0.14"), (percent, "$14"), (plain, "14%")]:
        with pytest.raises(DataError, match=r"line 2, column 'v'.* in '%'"):
            encode(write(f"v\n{cell}\n"), schema)
    with pytest.raises(DataError, match="not in '%'"):
        fit(write("v,label\n14.2%,a\n12,b\n9%,b\n", "mixed.csv"))


@pytest.mark.parametrize("unit", ["", "$"])
def test_stored_schemas_read_percent_as_a_hundredth(encode, write, unit):
    columns = [{"name": "v", "kind": "number", "unit": unit}, {"name": "label", "kind": "label"}]
    saved = {"version": 1, "classes": [0, 1], "num_features": 1, "has_header": True}
    schema = Schema.from_dict({**saved, "columns": columns})
    assert encode(write("v\n14%\n14\n"), schema)[:, 0] == pytest.approx([0.14, 14])


@pytest.mark.parametrize("rows", [1, 100])
def test_blank_rows_among_the_data_are_logged_once(fit, encode, write, caplog, small_blocks, rows):
    schema = fit(write("v,z,label\n1.5,2,a\n,,\n3.5,7,b\n")).schema
    data = "1.5,2\n" * rows
    assert len(encode(write(f"v,z\n{data}\n{data},\n,\n"), schema)) == 2 * rows
    assert not caplog.messages
    assert len(encode(write(f"v,z\n{data},\n{data},\n{data},\n"), schema)) == 3 * rows
    assert len(encode(write(f"v,z\n,\n{data}"), schema)) == rows
    between, leading = caplog.messages
    assert f"2 blank rows among the data, the first on line {rows + 2}." in between
    assert "1 blank row among the data, the first on line 2." in leading


def test_declared_values_are_not_missing(fit, encode, write):
    head = "@relation r\n@attribute c {None,'x y',NA}\n@attribute class {NA,EU}\n@data\n"
    result = fit(write(head + "None,NA\nNA,EU\n?,EU\nNA,NA\n", "a.arff"))
    assert result.schema.columns[0].categories == ("NA", "None")
    assert result.x.tolist() == [[0, 1], [1, 0], [0, 0], [1, 0]]
    assert result.labels == ["NA", "EU", "EU", "NA"]
    assert encode(write("c\nNone\nnull\n"), result.schema).tolist() == [[0, 1], [0, 0]]


def test_a_parquet_dictionary_of_integers_is_a_category(fit, encode, tmp_path):
    codes, path = pa.array([30, 10, None, 10]).dictionary_encode(), tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pa.table({"c": codes, "label": codes.fill_null(10)}), path)
    result = fit(path)
    assert (
        result.x.tolist()
        == encode(path, result.schema).tolist()
        == [[0, 1], [1, 0], [0, 0], [1, 0]]
    )
    assert result.labels == [30, 10, 10, 10]
    assert fit(path, numeric="c").x[:2, 0].tolist() == [30, 10]


def test_years_above_words_are_a_header(fit, write):
    rows = "1.5,2,a\n3.5,7,b\n2.5,1,a\n"
    assert fit(write("2019,2020,2021\n" + rows), target="2021").labels == ["a", "b", "a"]
    assert fit(write("2019,2020,b\n" + rows)).labels == ["b", "a", "b", "a"]


@pytest.mark.parametrize(("last", "is_data"), [("7.5,10,Total", False), ("2.5,3,Total", True)])
def test_a_filled_total_row_is_known_by_its_sums(fit, write, last, is_data):
    result = fit(write(f"v,z,label\n1.5,2,a\n3.5,7,b\n2.5,1,a\n{last}\n"))
    assert result.labels == ["a", "b", "a"] + ["Total"] * is_data
