"""A run folder, from the claim to the finished model.

A run first writes only a record of itself and checkpoints, so an earlier model stays in use.
The model with its backbone then replaces that one in a single step, and the record goes last.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from torch import Tensor

from torchsvm.files import blaming, holding, write_atomically
from torchsvm.model import model_file, run_files
from torchsvm.pretrained.stored import remove_others
from torchsvm.runs import SEPARATE_BACKBONE

PICTURES: tuple[str, ...] = ("confusion-matrix", "training-curves", "search", "decision-regions")
PICTURES += ("predictions", "labels", "scores", "telling-words", "worst-mistakes")


@dataclass(frozen=True)
class Record:
    """What an unfinished run needs to go on, besides its checkpoint.

    Attributes:
        config: Its resolved config, as YAML.
        earlier_checkpoint: The checksum of a checkpoint that was here before, and is not its own.
        grid: The ``search`` options of a `tune` that has yet to search.
        search: The candidates that the search scored.
        searched_rows: The checksum of the rows that it scored them on.
    """

    config: str
    earlier_checkpoint: str | None = None
    grid: dict[str, Any] | None = None
    search: list[dict[str, Any]] | None = None
    searched_rows: str | None = None


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / run_files.CONFIG
        self.metrics = self.path / run_files.METRICS
        self.checkpoint = self.path / run_files.CHECKPOINT
        self.unfinished = self.path / run_files.UNFINISHED
        self.description = self.path / model_file.DESCRIPTION
        self.extras = [self.path / SEPARATE_BACKBONE, *(self.path / f"{n}.png" for n in PICTURES)]
        self.is_new = False

    @classmethod
    def unused(cls) -> Iterator[RunFolder]:
        """Candidates for `create`."""
        paths = (Path("runs", f"run-{number}") for number in count(1))
        return (cls(path) for path in paths if not path.exists())

    def create(self) -> bool:
        """Whether this call made the folder. Of several at once, only one does."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            self.path.mkdir()
            self.is_new = True
        return self.is_new

    @contextmanager
    def claimed(self, record: Record, resume: bool, overwrite: bool) -> Iterator[None]:
        """Hold the folder for the run of `record`, or with `resume`, for the one that is here."""
        self.is_new |= not self.path.exists()
        try:
            with holding(self.path):
                self._refuse_others_work(resume, overwrite)
                with self._undone_if_refused() as checkpoint:
                    if not (resume and self.saved_config()):
                        self.note(replace(record, earlier_checkpoint=checkpoint))
                    yield
        finally:
            if self.is_new:
                with suppress(OSError):  # it is not empty
                    self.path.rmdir()

    def record(self) -> Record | None:
        with suppress(FileNotFoundError, NotADirectoryError), blaming(self.unfinished):
            return Record(**json.loads(self.unfinished.read_bytes()))
        return None

    def note(self, record: Record) -> None:
        write_atomically(self.unfinished, json.dumps(asdict(record), indent=1).encode())

    def saved_config(self) -> str | None:
        """The config of the run that --resume goes on with."""
        if record := self.record():
            return record.config
        return self.config.read_text("utf-8") if run_files.has_run_config(self.path) else None

    def saved_search(self) -> list[dict[str, Any]] | None:
        if record := self.record():
            return record.search
        return self.saved_metrics().get("search")  # it ended at a step limit

    def saved_metrics(self) -> dict[str, Any]:
        with suppress(FileNotFoundError), blaming(self.metrics):
            return dict(json.loads(self.metrics.read_bytes()))
        return {}

    def has_own_checkpoint(self) -> bool:
        earlier = record.earlier_checkpoint if (record := self.record()) else None
        return self.checkpoint.exists() and not (earlier and earlier == self._checkpoint_sum())

    def is_finished(self) -> bool:
        return self.metrics.exists() and not (self.unfinished.exists() or self.checkpoint.exists())

    def begin(self, config: str) -> None:
        """Show the config while the run trains, unless an earlier run's is there."""
        if not self.config.exists():
            write_atomically(self.config, config.encode())

    def finish(
        self,
        model: tuple[dict[str, Any], dict[str, Tensor]],
        config: str,
        metrics: dict[str, Any],
    ) -> None:
        """Cut short anywhere, this leaves a whole model, and a run that can be resumed."""
        files = {self.config: config.encode(), self.metrics: json.dumps(metrics, indent=1).encode()}
        model_file.write_model(self.path, *model, files)
        remove_others(self.path, model[0]["parts"].get("pretrained"))
        can_go_on = not metrics["converged"] and self.has_own_checkpoint()
        for path in [*self.extras, *([] if can_go_on else [self.checkpoint]), self.unfinished]:
            path.unlink(missing_ok=True)

    def _refuse_others_work(self, resume: bool, overwrite: bool) -> None:
        has_config, has_record = run_files.has_run_config(self.path), self.unfinished.exists()
        suspects = [] if has_config else [self.config]
        if not (has_config or has_record):
            suspects += [self.metrics, self.checkpoint, *self.extras]
        if foreign := next((path for path in suspects if path.exists()), None):
            raise FileExistsError(
                f"{foreign} was not written by a run of torchsvm, or is damaged; move it, or pass "
                "another --out"
            )
        model_file.refuse_foreign_description(self.path)
        if overwrite:
            return
        if self.description.exists() and not (has_config or has_record):
            raise FileExistsError(
                f"{self.path} holds a saved model, and no run to resume; pass --overwrite or "
                "another --out"
            )
        if not resume and (has_config or self.description.exists() or self.checkpoint.exists()):
            raise FileExistsError(
                f"{self.path} already holds a run; pass --resume, --overwrite or another --out"
            )

    @contextmanager
    def _undone_if_refused(self) -> Iterator[str | None]:
        """A run that fails with nothing to show leaves the folder as it found it."""
        checkpoint, model = self._checkpoint_sum(), model_file.stamp(self.path)
        before = {path: _content(path) for path in (self.config, self.unfinished)}
        try:
            yield checkpoint
        except ChildProcessError:  # a rank was killed, and the run can be resumed
            raise
        except Exception:
            if (checkpoint, model) == (self._checkpoint_sum(), model_file.stamp(self.path)):
                for path, content in before.items():
                    if content is None:
                        path.unlink(missing_ok=True)
                    elif content != _content(path):
                        write_atomically(path, content)
            raise

    def _checkpoint_sum(self) -> str | None:
        with suppress(FileNotFoundError), self.checkpoint.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
        return None


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None
