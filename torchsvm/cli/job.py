"""One training run, from a parsed config to a finished run folder."""

import gc
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from importlib import import_module
from typing import Any

import torch
from jsonargparse import ArgumentParser, Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, LambdaCallback
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from torchsvm.cli import end_to_end, processes, say, sources
from torchsvm.cli.config import DataSettings, NetworkSettings, dump, refuse_other_model
from torchsvm.cli.judging import Judge
from torchsvm.cli.run_folder import Record, RunFolder
from torchsvm.data import Dataset
from torchsvm.data.collect import collect_encoded
from torchsvm.data.errors import DataError, listing
from torchsvm.data.spelling import Lookup
from torchsvm.model.fitted import About, Model
from torchsvm.nn.svm import SVM
from torchsvm.runs import open_model, pack_run, shaped
from torchsvm.settings import Settings
from torchsvm.tasks import Classification
from torchsvm.tasks.tally import figure
from torchsvm.training import fitting
from torchsvm.training.checkpoints import (
    DATA_CHANGED,
    AtomicCheckpointIO,
    Checkpoints,
    Stopped,
    rows_checksum,
)
from torchsvm.training.datamodule import SVMDataModule
from torchsvm.training.progress import Progress, monitored
from torchsvm.training.quiet import without_lightning_advice

NETWORK_EPOCHS = 10  # a network, unlike a solver, does not stop by itself
CHECKED_BYTES = 1 << 28  # of a finished run's rows; reading more would show in its time


class Job:
    def __init__(self, parser: ArgumentParser, config: Namespace) -> None:
        self.parser, self.config = parser, config
        torch.manual_seed(config.model.random_state or 0)  # before a backbone draws its weights
        self.built = built = parser.instantiate(config)
        self.settings = Settings(**built.model.as_dict())
        self.data = DataSettings(**built.data.as_dict())
        self.network = network = NetworkSettings(**built.network.as_dict())
        if network.backbone is not None:
            network.backbone = shaped(network.backbone, network.input_shape)
        elif network != NetworkSettings():
            raise ValueError("the network options need network.backbone")
        if built.datamodule is not None and self.data.train is not None:
            raise ValueError("give --data.train or --datamodule, not both")
        if config.plots:  # a missing extra should show before training, not after
            import_module("torchsvm.cli.pictures")
        self.is_end_to_end = not network.frozen
        callbacks = built.trainer.callbacks or []
        watched = monitored(callbacks if isinstance(callbacks, list) else [callbacks])
        self.val_monitor = next((name for name in watched if name.startswith("val_")), None)
        # Folds give a monitor no rows to watch, and a backbone is too slow to run for each.
        self.may_fold = network.backbone is None and not self.val_monitor
        self.shows_progress = config.trainer.enable_progress_bar
        self.metrics: dict[str, Any] = {}
        self.summary: dict[str, Any] = {}
        self.progress = Progress(self.shows_progress)
        self.rows_checksum = cache(self._rows_checksum)

    def run(self) -> None:
        with without_lightning_advice():
            self._choose_folder()
            self.device, config = self.trainer.strategy.root_device, self.config
            record = Record(dump(self.parser, config), grid=self.grid())
            claim = self.folder.claimed(record, config.resume, config.overwrite)
            with claim if self.trainer.is_global_zero else nullcontext():
                self._run_in_folder()

    def grid(self) -> dict[str, Any] | None:
        """What to search before training."""
        return None

    def tune(self, record: Record) -> None:
        raise ValueError(
            f"the run stopped in its search: torchsvm tune --out {self.folder.path} --resume"
        )

    def _choose_folder(self) -> None:
        """Only a Trainer knows whether this process is the one that writes."""
        out = self.config.out
        for folder in [RunFolder(out)] if out else RunFolder.unused():
            self.folder = folder
            self.trainer = self._make_trainer()
            if out or not self.trainer.is_global_zero or folder.create():
                return

    def _run_in_folder(self) -> None:
        folder, leads = self.folder, self.trainer.is_global_zero
        if self.config.resume and leads:
            refuse_other_model(self.parser, self.config, folder)
        if self.config.resume and folder.is_finished():
            open_model(folder.path)  # or it names what is missing
            self._refuse_other_rows()
            self._say(f"The run in {folder.path} has already finished.")
            return
        self.prepare()
        if leads:
            self._search_once()
        started = time.perf_counter()
        if leads:
            folder.begin(dump(self.parser, self.config))
        model = self._train()
        self.metrics["fit_seconds"] = time.perf_counter() - started
        if leads:
            self._finish(model)

    def _refuse_other_rows(self) -> None:
        """A finished run is no model of data that has changed since. Data that is gone has not."""
        if (checksum := self.folder.saved_metrics().get("rows_checksum")) is None:
            return

        def is_same(rows: Dataset) -> bool:
            return rows_checksum(rows, most_bytes=CHECKED_BYTES) == checksum

        with suppress(DataError):
            if not is_same(self._read(is_same).train):
                raise ValueError(f"the run in {self.folder.path} has finished, but {DATA_CHANGED}")

    def _search_once(self) -> None:
        record = self.folder.record()
        if record and record.grid is not None:
            self.tune(record)
        elif record and record.searched_rows and record.searched_rows != self.rows_checksum():
            raise ValueError(f"cannot resume the run in {self.folder.path}: {DATA_CHANGED}")
        if search := self.folder.saved_search():
            self.metrics["search"] = search

    def prepare(self) -> None:
        """Read the data."""
        if self.built.datamodule is not None:
            self.sources = sources.from_datamodule(self.built.datamodule)
        elif self.config.resume and self.folder.has_own_checkpoint():
            self.sources = self._read(self.checkpoints.is_of)
        else:
            self.sources = self._read()
        if self.val_monitor and self.sources.validation is None:
            raise ValueError(f"monitoring {self.val_monitor} needs data.val or data.holdout")
        if self.sources.schema is not None:
            self._say(
                f"{len(self.sources.train):,} training rows; {self.sources.schema.describe()}"
            )
        task = self.sources.schema.task if self.sources.schema else self.settings.task
        has_classes = task in ("auto", Classification.name)
        if self.is_end_to_end and not has_classes:
            raise ValueError(f"end to end, the command trains only classifiers, not {task}")
        if isinstance(self.settings.class_weight, dict) and has_classes and not self.is_end_to_end:
            weights = self._weights_by_class(self.settings.class_weight)
            self.settings = replace(self.settings, class_weight=weights)

    def _read(self, is_as_before: Callable[[Dataset], bool] | None = None) -> sources.Sources:
        options = self.may_fold, self.shows_progress and self.trainer.is_global_zero
        found = sources.from_files(self.data, self.settings.task, self.settings.seed, *options)
        # Up to release 0.3, `scale: auto` standardised flags with the rest, as `true` does.
        is_scaled = found.schema and self.data.scale == "auto" and any(found.schema.recipe[-1] != 1)
        if is_scaled and is_as_before and not is_as_before(found.train):
            self.data, self.config.data.scale = replace(self.data, scale=True), True
            return self._read()
        return found

    @cached_property
    def datamodule(self) -> SVMDataModule:
        """The rows as the solver takes them: after the frozen backbone, if there is one."""
        splits, schema = [self.sources.train, self.sources.validation], self.sources.schema
        if (backbone := self.network.backbone) is not None:
            backbone.to(self.device)
            splits = [sources.features(backbone, rows) for rows in splits if rows is not None]
            if schema is not None:
                splits = [collect_encoded(rows, schema.strata) for rows in splits]
                splits[0].groups = self.sources.train.groups
        return SVMDataModule(*splits, task=self.settings.task, schema=schema)

    def _weights_by_class(self, given: dict[Any, float]) -> dict[Any, float]:
        """A config's labels are matched as a file's are. One that matches no class is a typo."""
        names = self.datamodule.task.labels
        find = Lookup(names)
        weights: dict[Any, float] = {}
        for label, weight in given.items():
            if (index := find(label)) < 0:
                raise ValueError(
                    f"model.class_weight names {label!r}, which is not among {listing(names)}"
                )
            if weights.setdefault(names[index], weight) != weight:
                raise ValueError(f"model.class_weight has two weights for {names[index]!r}")
        return weights

    def _rows_checksum(self) -> str | None:
        if isinstance(self.sources.train, Dataset):
            return rows_checksum(self.sources.train)
        if self.is_end_to_end:  # a loader may draw other rows in every epoch
            return None
        # A backbone's features round differently on other hardware.
        self.datamodule.setup()
        return rows_checksum(self.datamodule.sets["train"], self.network.backbone is not None)

    def _make_trainer(self) -> Trainer:
        options = self.built.trainer.as_dict()
        seconds = self.config.checkpoint_seconds
        self.checkpoints = Checkpoints(self.folder.checkpoint, seconds, self.rows_checksum)
        announcer = LambdaCallback(on_fit_start=self._announce)
        additions: dict[str, list[Any]] = {
            "callbacks": [self.progress, self.checkpoints, announcer],
            "plugins": [AtomicCheckpointIO()],
        }
        for name, ours in additions.items():
            given = options[name] or []
            options[name] = [*ours, *(given if isinstance(given, list) else [given])]
        if not any(isinstance(plugin, ClusterEnvironment) for plugin in options["plugins"]):
            options["plugins"] += processes.fit_to_launcher(options)
        options["enable_checkpointing"] = options["enable_checkpointing"] or any(
            isinstance(callback, Checkpoint) for callback in options["callbacks"]
        )
        options["enable_progress_bar"] = False  # Lightning's bar writes to stdout
        options["default_root_dir"] = options["default_root_dir"] or self.folder.path
        if self.is_end_to_end and options["max_epochs"] == options["max_steps"] == -1:
            options["max_epochs"] = NETWORK_EPOCHS
        try:
            with processes.without_slurm_detection():
                return Trainer(**options)
        except MisconfigurationException as error:
            raise ValueError(str(error)) from None

    def _announce(self, trainer: Trainer, module: Any) -> None:
        if not self.is_end_to_end:
            self._say(f"Model: {module.solver.plan.describe()}")

    def _train(self) -> Model:
        resumes = self.config.resume and self.folder.has_own_checkpoint()
        advice = f"To go on: torchsvm fit --out {self.folder.path} --resume"
        schema = self.sources.schema
        if resumes and schema and schema.has_extremes and not self.checkpoints.has_checksum():
            raise ValueError(
                "cannot resume: the run began under a release that scaled columns by their extreme "
                "values too; start again with --overwrite"
            )
        fit: Callable[..., Any]
        if self.is_end_to_end:
            fit = end_to_end.fitter(self.settings, self.network, self.sources, self.trainer)
        else:
            self.datamodule.setup()
            fit = partial(fitting.fit, self.settings, self.datamodule, self.trainer)
        try:
            with (
                processes.without_slurm_detection(),
                self.checkpoints.blamed() if resumes else nullcontext(),
                processes.naming_dead_ranks(self.trainer, advice),
            ):
                module = fit(checkpoint=self.folder.checkpoint if resumes else None)
        except Stopped:
            self._say(f"Stopped. {advice}")
            raise
        except SIGTERMException:  # before the first step; Lightning would exit with 0
            raise SystemExit(143) from None
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            # While DDP holds the group, gloo's threads outlive it, and can abort the exit.
            gc.collect()
            with processes.naming_dead_ranks(self.trainer, advice):
                self.trainer.strategy.barrier()
            torch.distributed.destroy_process_group()
        return self._best_model(module)

    def _best_model(self, module: Any) -> Model:
        """The one that a ModelCheckpoint with a monitor chose, or else the last."""
        self.summary = {"steps": self.trainer.global_step, "converged": None}
        if not self.is_end_to_end:
            self.summary = {key: module.model.about[key] for key in self.summary}
        keeper = self.trainer.checkpoint_callback
        best = getattr(keeper, "monitor", None) and getattr(keeper, "best_model_path", None)
        if best and self.trainer.is_global_zero:
            checkpoint = AtomicCheckpointIO().load_checkpoint(best, weights_only=True)
            module.load_state_dict(checkpoint["state_dict"])
            self.summary["kept_step"] = checkpoint["global_step"]
            say(f"Keeping the model of step {checkpoint['global_step']:,}, from {best}")
            if self.settings.probability:
                module.calibrate()
        if not self.is_end_to_end:
            return module.model
        svm, schema = SVM.of_head(module.to(self.device).head), self.sources.schema
        task = Classification.of_module(svm, schema.classes if schema else range(svm.num_classes))
        about = About(model="a head trained end to end", steps=self.trainer.global_step)
        model = Model(task, svm, schema=schema, about=about)
        rows = self.sources.validation or self.sources.train
        is_weighted = getattr(module.loss, "weight", None) is not None
        model.calibrate(sources.features(module.backbone, rows), is_weighted)
        return model

    def _finish(self, model: Model) -> None:
        backbone, metric = self.network.backbone, model.task.metric
        judge = Judge(model, backbone, self.data, self.sources)
        tallies = judge.tallies(self.settings, self.device)
        reports = {name: tally.report() for name, tally in tallies.items()}
        summary = {"model": model.about["model"]} | self.summary
        summary |= {f"{name}_{metric}": result[metric] for name, result in reports.items()}
        if self.sources.schema is not None:
            self.metrics["rows_checksum"] = rows_checksum(
                self.sources.train, most_bytes=CHECKED_BYTES
            )
        self.metrics = summary | self.metrics | reports | {"history": self.progress.history}
        config = dump(self.parser, self.config)
        self.folder.finish(pack_run(model, backbone, config), config, self.metrics)
        say(
            f"Trained in {self.metrics['fit_seconds']:.1f} s and {summary['steps']:,} steps; "
            f"saved in {self.folder.path}"
        )
        for name, result in reports.items():
            folded = f", in {judge.folds} folds" * self.sources.is_folded
            shown = "outliers" if result[metric] is None and "outliers" in result else metric
            print(f"{name} {shown} {figure(result[shown])} on {result['rows']:,} rows{folded}")
        train = None if self.is_end_to_end else self.datamodule.sets["train"]
        judge.warn_of_guessing(tallies, train)
        if self.config.plots:
            from torchsvm.cli.pictures import draw

            draw(
                self.folder.path, model, self.metrics, tallies, train if backbone is None else None
            )

    def _say(self, text: str) -> None:
        if self.trainer.is_global_zero:
            say(text)
