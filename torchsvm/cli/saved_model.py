"""What `test` and `predict` share: a saved model, and files to stream through it."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchsvm.cli import COMMANDS

if TYPE_CHECKING:
    from torchsvm.model.fitted import Model

FILE_OPTIONS = {
    "target": "the label column, if it is not named as in training",
    "header": "true or false: whether a table starts with column names",
    "separator": "the character between fields",
    "decimal": "the decimal mark",
    "encoding": "the text encoding",
    "date_format": "how dates are written, such as %%d/%%m/%%Y",
    "missing": "another word for a missing value",
    "missing_labels": "error, drop or keep: what a missing label does in a test",
    "sheet": "the sheet of a workbook, by name",
}


def make_parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"torchsvm {command}", description=COMMANDS[command])
    parser.add_argument("run", help="a run folder, a folder that save wrote, or LIBSVM's .model")
    parser.add_argument("files", nargs="+", help="files, folders or globs; - is standard input")
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda, cuda:1, ...")
    for name, meaning in FILE_OPTIONS.items():
        choices = ("true", "false") if name == "header" else None
        action = "append" if name == "missing" else "store"
        parser.add_argument(
            f"--{name}", f"--data.{name}", action=action, choices=choices, help=meaning
        )
    return parser


def open_run(options: argparse.Namespace, labels: bool) -> tuple[Model, Iterator[Any]]:
    """The model, and the files' rows as its SVM takes them."""
    from torchsvm.data import Column, Schema, stream
    from torchsvm.model.libsvm_file import is_libsvm_file, read_for_libsvm_rows
    from torchsvm.runs import open_model, through

    path = Path(options.run)
    model, backbone = (
        (read_for_libsvm_rows(path), None) if is_libsvm_file(path) else open_model(path)
    )
    try:
        model.to(options.device)
        if backbone is not None:
            backbone.to(options.device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use the device {options.device!r}: {error}") from None
    reading = {k: v for k, v in vars(options).items() if k in FILE_OPTIONS and v is not None}
    if "header" in reading:
        reading["header"] = reading["header"] == "true"
    schema = model.schema
    if schema is None:
        if backbone is not None:
            raise ValueError("this run was not trained from files; use torchsvm.load_network")
        columns = tuple(Column(name, "number") for name in model.feature_names or ())
        if columns:
            is_named = model.task.strata == 1 and all(isinstance(x, str) for x in model.task.labels)
            names = model.task.labels if is_named else ["label"]
            columns += tuple(Column(name, "label") for name in names)
        schema = Schema(
            model.task.labels,
            model.svm.in_features,
            columns,
            bool(columns),
            is_sparse=model.is_sparse,
            task=model.task.name,
        )
    if not labels:
        options.id = reading["id"] = schema.id_column if options.id is None else options.id or None
    if schema.embedded:
        reading["embedder"], backbone = backbone, None
    batches = stream(options.files, schema, labels, progress=True, **reading)
    return model, through(backbone, batches)
