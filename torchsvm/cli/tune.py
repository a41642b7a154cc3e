"""``torchsvm tune``"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torchsvm.cli import say
from torchsvm.cli.config import dump, make_parser, parse
from torchsvm.cli.job import Job
from torchsvm.cli.run_folder import Record
from torchsvm.estimators.scoring import scoring_by
from torchsvm.runs import classes_in_any_argument
from torchsvm.training.search import search


class TuningJob(Job):
    def grid(self) -> dict[str, Any]:
        if self.is_end_to_end or self.trainer.world_size > 1:
            raise ValueError(
                "tune runs the solver in one process: no end-to-end network, one device"
            )
        return self.config.search.as_dict()

    def tune(self, record: Record) -> None:
        """Search, and note the winner in the run's config, so that it is never searched again."""
        self.datamodule.setup()
        grid, train = record.grid or {}, self.datamodule.sets["train"]
        task, metric = self.datamodule.task, grid.get("metric")
        best, candidates = search(
            self.settings,
            train,
            task,
            C=grid["C"],
            gamma=grid["gamma"],
            cv=grid["folds"],
            scoring=None if metric in (None, task.metric) else scoring_by(metric, task.strata),
            device=self.device,
            progress=self.shows_progress,
        )
        chosen = ", ".join(f"{name} {value:g}" for name, value in best.params.items())
        figure = f"{best.metric} {best.score:.4f}"
        say(f"Best of {len(candidates)}: {chosen}, with {figure} across the folds")
        self.settings = replace(self.settings, **best.params)
        for name, value in best.params.items():
            self.config.model[name] = value
        scores = [candidate.summary() for candidate in candidates]
        config = dump(self.parser, self.config)
        self.folder.note(
            Record(config, record.earlier_checkpoint, None, scores, self.rows_checksum())
        )


@classes_in_any_argument()
def run(arguments: Sequence[str]) -> None:
    parser = make_parser("tune")
    values = list[float] | None
    parser.add_argument("--search.C", type=values, help="values to try, such as [1,10,100]")
    parser.add_argument(
        "--search.gamma", type=values, help="values to try; by default around scale"
    )
    parser.add_argument("--search.folds", type=int, default=5, help="cross-validation folds")
    parser.add_argument(
        "--search.metric", type=str | None, help="any of scikit-learn's scorers, by its name"
    )
    TuningJob(parser, parse(parser, arguments)).run()
