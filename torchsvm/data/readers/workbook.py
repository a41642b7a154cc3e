"""Excel and OpenDocument workbooks. A sheet is read as the CSV file that it would be saved as."""

import csv
import io
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, SheetTypeEnum, SheetVisibleEnum, load_workbook

from torchsvm.data.chunk import Chunk
from torchsvm.data.errors import DataError, listing
from torchsvm.data.readers.delimited import read_table
from torchsvm.data.readers.files import open_seekable
from torchsvm.data.readers.layout import Dialect
from torchsvm.data.readers.request import ReadRequest
from torchsvm.data.readers.text import Block


def read(path: Path, request: ReadRequest) -> Iterator[Chunk]:
    try:
        with open_seekable(path) as stream:
            sheet = _choose_sheet(path, load_workbook(stream), request.sheet)
    except CalamineError as error:
        raise DataError(
            f"{path} is a damaged or locked workbook, or an archive of several files ({error})."
        ) from None
    if sheet and sheet.start:
        text = io.StringIO()
        text.write("\n" * sheet.start[0])  # so that line numbers are the sheet's row numbers
        rows = ([_as_text(cell, request.decimal) for cell in row] for row in sheet.to_python())
        csv.writer(text, lineterminator="\n").writerows(rows)
        yield from read_table(
            iter([Block(text.getvalue().encode(), path, 1)]), request, Dialect(",")
        )


def _choose_sheet(path: Path, book: Any, name: str | int | None) -> Any:
    """The named sheet, or the only one that shows a table. Notes fill just one row or column."""
    if name is not None:
        if str(name) not in book.sheet_names:
            raise DataError(f"{path} has no sheet {name!r}, only {listing(book.sheet_names)}.")
        return book.get_sheet_by_name(str(name), load_merged_cells=False)
    sheets = [
        book.get_sheet_by_name(about.name, load_merged_cells=False)
        for about in book.sheets_metadata
        if (about.typ, about.visible) == (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
    ]
    filled = [sheet for sheet in sheets if sheet.height]
    tables = [sheet for sheet in filled if min(sheet.height, sheet.width) > 1] or filled
    if len(tables) > 1:
        names = listing([sheet.name for sheet in tables])
        raise DataError(f"{path} has several sheets of data. Set `sheet` to one of {names}.")
    return tables[0] if tables else None


def _as_text(cell: Any, decimal: str | None) -> str:
    if isinstance(cell, timedelta):
        cell /= timedelta(hours=1)
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", decimal or ".")
    return " ".join(str(cell).splitlines())
