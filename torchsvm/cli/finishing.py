"""What a run measures and shows of its model, once that is trained."""

from typing import Any, cast

from torchsvm.cli import say
from torchsvm.cli.explaining import WorstMistakes, telling_words
from torchsvm.cli.judging import Judge
from torchsvm.cli.run_folder import RunFolder
from torchsvm.data import Dataset
from torchsvm.data.store.dataset import StoredDataset
from torchsvm.devices import Device
from torchsvm.settings import Settings
from torchsvm.tasks.tally import figure


class Findings:
    def __init__(self, judge: Judge, settings: Settings, device: Device, draws: bool) -> None:
        self.judge, self.draws, self.mistakes = judge, draws, WorstMistakes()
        if draws:
            judge.on_scored = self.mistakes.add
        self.tallies = judge.tallies(settings, device)
        self.reports = {name: tally.report() for name, tally in self.tallies.items()}

    def headline(self) -> dict[str, Any]:
        metric = self.judge.model.task.metric
        return {f"{name}_{metric}": result[metric] for name, result in self.reports.items()}

    def details(self) -> dict[str, Any]:
        words = telling_words(self.judge.model, cast(StoredDataset, self.judge.splits.train))
        return self.reports | ({"telling_words": words} if words else {})

    def show(self, folder: RunFolder, metrics: dict[str, Any], train: Dataset | None) -> None:
        """`train` has the rows as the solver took them, if one did."""
        judge, metric = self.judge, self.judge.model.task.metric
        say(
            f"Trained in {metrics['fit_seconds']:.1f} s and {metrics['steps']:,} steps; "
            f"saved in {folder.path}"
        )
        for name, result in self.reports.items():
            folded = f", in {judge.folds} folds" * judge.splits.is_folded
            shown = "outliers" if result[metric] is None and "outliers" in result else metric
            print(f"{name} {shown} {figure(result[shown])} on {result['rows']:,} rows{folded}")
        judge.warn_of_guessing(self.tallies, train)
        if self.draws:
            from torchsvm.cli.pictures import draw

            rows = train if judge.backbone is None else None
            draw(folder.path, judge.model, metrics, self.tallies, rows, self.mistakes)
