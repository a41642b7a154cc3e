"""The title of a table's second section is skipped or named, and never taken for a row."""

import pytest

from torchsvm.data import DataError

HEADER = "town,x,label\n"
ROWS = "Oslo,1.5,no\nRome,2.5,yes\n" * 10


@pytest.mark.parametrize(
    "heading",
    ["South site,,\n", ",,\nSouth site\nin May,,\n\n", "Total,80,\n,,\nSouth,,\n", "2024,,\n"],
)
def test_a_title_is_skipped_wherever_a_block_ends(heading, write, fit, encode, monkeypatch):
    top = f"2023,,\n{HEADER}{ROWS}"
    clean = fit(write(HEADER + ROWS * 2, "clean.csv"))
    for size in range(len(top) - 3, len(top + heading + HEADER), 2):
        monkeypatch.setattr("torchsvm.data.readers.text.BLOCK_BYTES", size)
        path = write(top + heading + HEADER + ROWS, f"{size}.csv")
        result = fit(path)
        assert (result.x.tolist(), result.labels) == (clean.x.tolist(), clean.labels)
        assert encode(path, clean.schema).tolist() == clean.x.tolist()


@pytest.mark.parametrize(("opening", "gap"), [("", ",,\n"), ("", "\n"), ("North site,,\n", "")])
def test_a_likely_title_without_a_header_is_named(opening, gap, write, fit, encode, monkeypatch):
    schema = fit(write(HEADER + ROWS, "clean.csv")).schema
    top = opening + HEADER + ROWS + gap
    path, line = write(f"{top}South site,,\n{ROWS}"), top.count("\n") + 1
    for size in (10_000, *range(len(top) - 5, len(top) + 15, 2)):
        monkeypatch.setattr("torchsvm.data.readers.text.BLOCK_BYTES", size)
        for read in (fit, lambda path: encode(path, schema)):
            with pytest.raises(DataError, match=f"line {line}: .*'South site' is a title"):
                read(path)
    assert len(fit(path, missing_labels="drop").x) == 40
    assert len(encode(write(f"{top}South site,NA,\n{ROWS}"), schema)) == 41


@pytest.mark.parametrize("line_end", ["\n", "\n\n"])
def test_a_row_with_only_its_first_value_stays_a_row(line_end, write, fit, encode, small_blocks):
    schema = fit(write(HEADER + ROWS, "clean.csv")).schema
    path = write((HEADER + ROWS + "Oslo,,\n" * 50 + ROWS).replace("\n", line_end))
    assert encode(path, schema)[20:70].tolist() == [[1, 0, 2]] * 50
    with pytest.raises(DataError, match=r"if 'Oslo' is a title\): the label is missing"):
        fit(path)


def test_a_title_is_named_among_two_columns(write, fit, encode):
    schema = fit(write(HEADER + ROWS, "clean.csv")).schema
    with pytest.raises(DataError, match=r"line 4: .*'South site' is a title"):
        encode(write("town,x\nOslo,1\n,\nSouth site,\nRome,2\nOslo,\n"), schema)


def test_a_lone_number_that_ends_a_section_stays_a_row(write, fit, encode):
    section = "North site,,\nx,z,label\n" + "1.5,2,no\n2.5,7,yes\n" * 3
    schema = fit(write(section, "clean.csv")).schema
    assert len(encode(write(f"{section}3.5,,\n{section}"), schema)) == 13


def test_a_field_of_several_lines_is_not_cut_at_a_block_end(write, fit, small_blocks):
    rows = '1.5,no,"one\n\ntwo"\n2.5,yes,"three\nfour"\n' * 40
    assert fit(write("x,label,note\n" + rows)).labels == ["no", "yes"] * 40
