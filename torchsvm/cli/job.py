"""One training run, from a parsed config to a finished run folder."""

import gc
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cache, cached_property
from importlib import import_module
from typing import Any

import torch
from jsonargparse import ArgumentParser, Namespace
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, LambdaCallback
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from torchsvm.cli import defaults, end_to_end, networks, processes, say, sources
from torchsvm.cli.config import DataSettings, NetworkSettings, dump, refuse_other_model
from torchsvm.cli.finishing import Findings
from torchsvm.cli.judging import Judge
from torchsvm.cli.run_folder import Record, RunFolder
from torchsvm.data import Dataset
from torchsvm.data.collect import collect_encoded
from torchsvm.data.errors import DataError, listing
from torchsvm.data.spelling import Lookup
from torchsvm.model.fitted import About, Model
from torchsvm.nn.svm import SVM
from torchsvm.pretrained import Pretrained, load_pretrained
from torchsvm.runs import open_model, pack_run
from torchsvm.settings import Settings
from torchsvm.tasks import Classification
from torchsvm.training.checkpoints import (
    DATA_CHANGED,
    AtomicCheckpointIO,
    Checkpoints,
    Stopped,
    rows_checksum,
)
from torchsvm.training.datamodule import SVMDataModule
from torchsvm.training.module import SVMModule
from torchsvm.training.network import NetworkModule
from torchsvm.training.progress import Progress, monitored
from torchsvm.training.quiet import without_lightning_advice

CHECKED_BYTES = 1 << 28  # of a finished run's rows; reading more would show in its time


class Job:
    def __init__(self, parser: ArgumentParser, config: Namespace) -> None:
        self.parser, self.config = parser, config
        torch.manual_seed(config.model.random_state or 0)  # before a backbone draws its weights
        self.built = built = parser.instantiate(config)
        model = built.model.as_dict()
        self.unset = [name for name in ("kernel", "loss") if model[name] is None]
        self.settings = Settings(**{k: v for k, v in model.items() if k not in self.unset})
        self.data = DataSettings(**built.data.as_dict())
        given, has_datamodule = (
            NetworkSettings(**built.network.as_dict()),
            built.datamodule is not None,
        )
        self.network = network = networks.settled(given, self.settings, has_datamodule)
        config.network.batch_size = network.batch_size
        if network.backbone is not None and self.data.text == "auto":  # it has a fixed width
            self.data = replace(self.data, text=())
        if has_datamodule and self.data.train is not None:
            raise ValueError("give --data.train or --datamodule, not both")
        if config.plots:  # a missing extra should show before training, not after
            import_module("torchsvm.cli.pictures")
        self.is_end_to_end = not network.frozen
        callbacks = built.trainer.callbacks or []
        watched = monitored(callbacks if isinstance(callbacks, list) else [callbacks])
        self.val_monitor = next((name for name in watched if name.startswith("val_")), None)
        # Folds give a monitor no rows to watch, and a backbone is too slow to run for each.
        self.may_fold = network.backbone is None and network.frozen and not self.val_monitor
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
        """Read the data, extract any features, and settle the defaults that depend on them."""
        if self.built.datamodule is not None:
            self.sources = sources.from_datamodule(self.built.datamodule)
        elif self.resumes:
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
        if self.pretrained is not None:
            self._extract(self.pretrained)
        if isinstance(self.settings.class_weight, dict) and has_classes and not self.is_end_to_end:
            weights = self._weights_by_class(self.settings.class_weight)
            self.settings = replace(self.settings, class_weight=weights)
        if self.unset:
            self._settle_defaults()

    @cached_property
    def pretrained(self) -> Pretrained | None:
        name = self.network.pretrained
        return None if name is None else load_pretrained(name).to(self.device)

    @property
    def resumes(self) -> bool:
        return bool(self.config.resume and self.folder.has_own_checkpoint())

    @property
    def advice(self) -> str:
        return f"To go on: torchsvm fit --out {self.folder.path} --resume"

    def _extract(self, pretrained: Pretrained) -> None:
        """The first reading has found the files' faults, and extracted nothing."""
        assert self.sources.schema is not None
        if self.is_end_to_end:
            networks.check_fine_tuning(self.network, self.sources.schema)
        if not self.is_end_to_end or (self.network.warm_start and not self.resumes):
            with processes.ranks_started(self.trainer):
                pretrained.freeze(may_round=self.network.precision == "auto")
                self.sources = self._read()

    def _settle_defaults(self) -> None:
        schema, rows = self.sources.schema, self.sources.train
        if schema and schema.counted and not self.config.get("search.gamma"):
            self.settings = defaults.for_text(self.settings, self.unset, schema, rows, self.device)
        for name in self.unset:
            self.config.model[name] = getattr(self.settings, name)
        if self.trainer.is_global_zero and (record := self.folder.record()):
            self.folder.note(replace(record, config=dump(self.parser, self.config)))

    def _read(self, is_as_before: Callable[[Dataset], bool] | None = None) -> sources.Sources:
        options = self.may_fold, self.shows_progress and self.trainer.is_global_zero
        found = sources.from_files(
            self.data, self.settings.task, self.settings.seed, *options, self.pretrained
        )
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
            splits = [rows for rows in splits if rows is not None]
            if schema is None:
                splits = [sources.features(backbone, rows) for rows in splits]
            else:
                with processes.ranks_joined(self.trainer, self.advice) as ranks:
                    found = (sources.shared_features(backbone, rows, ranks) for rows in splits)
                    splits = [collect_encoded(rows, schema.strata) for rows in found]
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
            options["max_epochs"] = (
                networks.TUNING_EPOCHS if self.network.pretrained else networks.EPOCHS
            )
        try:
            with processes.without_slurm_detection():
                return Trainer(**options)
        except MisconfigurationException as error:
            raise ValueError(str(error)) from None

    def _announce(self, trainer: Trainer, module: Any) -> None:
        if not self.is_end_to_end:
            self._say(f"Model: {module.solver.plan.describe()}")

    def _train(self) -> Model:
        resumes, advice = self.resumes, self.advice
        schema = self.sources.schema
        if resumes and schema and schema.has_extremes and not self.checkpoints.has_checksum():
            raise ValueError(
                "cannot resume: the run began under a release that scaled columns by their extreme "
                "values too; start again with --overwrite"
            )
        module: LightningModule
        if self.is_end_to_end:
            module = self._network_module()
            rows = end_to_end.loaders(self.network, self.sources)
        else:
            self.datamodule.setup()
            module, rows = SVMModule(**vars(self.settings)), {"datamodule": self.datamodule}
        checkpoint = self.folder.checkpoint if resumes else None
        try:
            with (
                processes.without_slurm_detection(),
                self.checkpoints.blamed() if resumes else nullcontext(),
                processes.naming_dead_ranks(self.trainer, advice),
            ):
                self.trainer.fit(module, **rows, ckpt_path=checkpoint, weights_only=True)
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

    def _network_module(self) -> NetworkModule:
        module = end_to_end.network_module(self.settings, self.network, self.sources)
        if self.network.warm_start and not self.resumes:
            end_to_end.warm_start(module, self.settings, self.datamodule, self.device)
        if self.pretrained is not None:
            self.pretrained.thaw()
            self.sources = self._read()  # so that rows are scored by the weights of the moment
        return module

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
                module.fitting.calibrate()
        if not self.is_end_to_end:
            return module.model
        svm, schema = SVM.of_head(module.to(self.device).head), self.sources.schema
        task = Classification.of_module(svm, schema.classes if schema else range(svm.num_classes))
        about = About(model="a head trained end to end", steps=self.trainer.global_step)
        model = Model(task, svm, schema=schema, about=about)
        rows = self.sources.validation or self.sources.train
        is_weighted = getattr(module.loss, "weight", None) is not None
        model.calibrate(sources.features(self.network.backbone, rows), is_weighted)
        return model

    def _finish(self, model: Model) -> None:
        backbone = self.network.backbone
        judge = Judge(model, backbone, self.data, self.sources)
        findings = Findings(judge, self.settings, self.device, self.config.plots)
        summary = {"model": model.about["model"]} | self.summary | findings.headline()
        if self.sources.schema is not None:
            self.metrics["rows_checksum"] = rows_checksum(
                self.sources.train, most_bytes=CHECKED_BYTES
            )
        elif backbone is not None:
            model.about["inputs"] = sources.input_shapes(self.sources.train)
        metrics = summary | self.metrics | findings.details() | {"history": self.progress.history}
        config = dump(self.parser, self.config)
        packed = pack_run(model, self.pretrained or backbone, config, self.folder.path)
        self.folder.finish(packed, config, metrics)
        train = None if self.is_end_to_end else self.datamodule.sets["train"]
        findings.show(self.folder, metrics, train)

    def _say(self, text: str) -> None:
        if self.trainer.is_global_zero:
            say(text)
