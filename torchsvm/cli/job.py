"""One training run, from a parsed config to a finished run folder."""

import gc
import time
import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, cached_property, partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from jsonargparse import ArgumentParser, Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from torchsvm.cli import end_to_end, processes, say, sources
from torchsvm.cli.config import DataSettings, NetworkSettings, dump, refuse_other_model
from torchsvm.cli.run_folder import Record, RunFolder
from torchsvm.data import Dataset
from torchsvm.data.collect import class_indices
from torchsvm.data.errors import listing
from torchsvm.data.spelling import Lookup
from torchsvm.model.fitted import Classifier
from torchsvm.nn.backbones import extract
from torchsvm.runs import open_model, pack_run, shaped, through
from torchsvm.settings import Settings
from torchsvm.tasks.confusion import beats_guessing, confusion, report
from torchsvm.training import fitting
from torchsvm.training.checkpoints import (
    DATA_CHANGED,
    AtomicCheckpointIO,
    Checkpoints,
    Stopped,
    rows_checksum,
)
from torchsvm.training.datamodule import Blocks, SVMDataModule
from torchsvm.training.module import SVMModule
from torchsvm.training.progress import Progress
from torchsvm.training.quiet import without_lightning_advice

NETWORK_EPOCHS = 10
SAMPLED_ROWS = 2000  # enough to tell a model from a guess, and quick to score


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
        self.shows_progress = config.trainer.enable_progress_bar
        self.metrics: dict[str, Any] = {}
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
            self._say(f"The run in {folder.path} has already finished.")
            return
        self.prepare()
        if leads:
            self._search_once()
        started = time.perf_counter()
        module = self._module()
        if leads:
            folder.begin(dump(self.parser, self.config))
        classifier = self._train(module)
        self.metrics["fit_seconds"] = time.perf_counter() - started
        if leads:
            self._finish(classifier)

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
        else:
            may_fold = self.network.backbone is None
            progress = self.shows_progress and self.trainer.is_global_zero
            self.sources = sources.from_files(self.data, self.settings.seed, may_fold, progress)
        if self.sources.schema is not None:
            self._say(
                f"{len(self.sources.train):,} training rows; {self.sources.schema.describe()}"
            )
        if isinstance(self.settings.class_weight, dict) and not self.is_end_to_end:
            weights = self._weights_by_class(self.settings.class_weight)
            self.settings = replace(self.settings, class_weight=weights)

    @cached_property
    def datamodule(self) -> SVMDataModule:
        """The rows as the solver takes them: after the frozen backbone, if there is one."""
        splits = [self.sources.train, self.sources.validation]
        if self.network.backbone is not None:
            self.network.backbone.to(self.device)
            splits = [None if rows is None else self._batches(rows) for rows in splits]
        schema = self.sources.schema
        classes: Any = None if schema is None else schema.classes
        if classes and self.network.backbone is not None:
            classes = range(len(classes))  # the features come with indices; `_finish` names them
        return SVMDataModule(*splits, classes=classes)

    def _weights_by_class(self, given: dict[Any, float]) -> dict[Any, float]:
        """A config's labels are matched as a file's are. One that matches no class is a typo."""
        self.datamodule.setup()
        names = self.sources.schema.classes if self.sources.schema else self.datamodule.classes
        find = Lookup(names)
        weights: dict[Any, float] = {}
        for label, weight in given.items():
            if (index := find(label)) < 0:
                raise ValueError(
                    f"model.class_weight names {label!r}, which is not among {listing(names)}"
                )
            if weights.setdefault(self.datamodule.classes[index], weight) != weight:
                raise ValueError(f"model.class_weight has two weights for {names[index]!r}")
        return weights

    def _rows_checksum(self) -> str | None:
        if isinstance(self.sources.train, Dataset):
            return rows_checksum(self.sources.train)
        if self.is_end_to_end:  # a loader may draw other rows in every epoch
            return None
        # A backbone's features round differently on other hardware.
        return rows_checksum(self.datamodule.sets["train"], self.network.backbone is not None)

    def _make_trainer(self) -> Trainer:
        options = self.built.trainer.as_dict()
        seconds = self.config.checkpoint_seconds
        self.checkpoints = Checkpoints(self.folder.checkpoint, seconds, self.rows_checksum)
        additions: dict[str, list[Any]] = {
            "callbacks": [self.progress, self.checkpoints],
            "plugins": [AtomicCheckpointIO()],
        }
        for name, ours in additions.items():
            given = options[name] or []
            options[name] = [*ours, *(given if isinstance(given, list) else [given])]
        if not any(isinstance(plugin, ClusterEnvironment) for plugin in options["plugins"]):
            options["plugins"] += processes.fit_to_launcher(options)
        options["enable_progress_bar"] = False  # Lightning's bar writes to stdout
        options["default_root_dir"] = options["default_root_dir"] or self.folder.path
        if self.is_end_to_end and options["max_epochs"] == options["max_steps"] == -1:
            options["max_epochs"] = NETWORK_EPOCHS
        try:
            with processes.without_slurm_detection():
                return Trainer(**options)
        except MisconfigurationException as error:
            raise ValueError(str(error)) from None

    def _module(self) -> Any:
        if self.is_end_to_end:
            return end_to_end.network_module(self.settings, self.network, self.sources.train)
        module = SVMModule(**vars(self.settings))
        self.datamodule.setup()
        plan = module.plan_for(self.datamodule.sets["train"], self.datamodule.classes)
        self._say(f"Model: {plan.describe()}")
        return module

    def _train(self, module: Any) -> Classifier:
        resumes = self.config.resume and self.folder.has_own_checkpoint()
        advice = f"To go on: torchsvm fit --out {self.folder.path} --resume"
        data: dict[str, Any]
        if self.is_end_to_end:
            data = {
                "train_dataloaders": end_to_end.loader(
                    self.sources.train, self.network, shuffle=True
                ),
                "val_dataloaders": end_to_end.loader(self.sources.validation, self.network) or [],
            }
        else:
            data = {"datamodule": self.datamodule}
        try:
            checkpoint = self.folder.checkpoint if resumes else None
            with (
                processes.without_slurm_detection(),
                self.checkpoints.blamed() if resumes else nullcontext(),
                processes.naming_dead_ranks(self.trainer, advice),
            ):
                self.trainer.fit(module, **data, ckpt_path=checkpoint, weights_only=True)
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
        if not self.is_end_to_end:
            return module.classifier
        svm = module.to(self.device).head_as_svm()
        about = {"model": "a head trained end to end", "steps": self.trainer.global_step}
        return Classifier(svm, list(range(svm.num_classes)), about=about)

    def _finish(self, classifier: Classifier) -> None:
        schema, backbone, scored = self.sources.schema, self.network.backbone, self.sources.scored
        if self.is_end_to_end:  # the solver calibrates its own model
            classifier.calibrate(self._batches(self.sources.validation or self.sources.train))
        classifier.about["has_backbone"] = backbone is not None
        if schema is not None:
            classifier.schema, classifier.classes = schema, schema.classes
        counts = {name: self._confusion(classifier, name, rows) for name, rows in scored.items()}
        if self.sources.is_folded:
            fit = partial(fitting.fit, self.settings, calibrate=False)
            for train, held_out in sources.file_folds(self.data, self.settings.seed):
                trial = fit(train, classifier.classes, self.device).classifier
                matrix = self._confusion(trial, "holdout", held_out)
                counts["holdout"] = counts.get("holdout", 0) + matrix
        reports = {name: report(matrix, classifier.classes) for name, matrix in counts.items()}
        summary = {key: classifier.about.get(key) for key in ("model", "steps", "converged")}
        summary |= {f"{name}_accuracy": result["accuracy"] for name, result in reports.items()}
        self.metrics = summary | self.metrics | reports | {"history": self.progress.history}
        config = dump(self.parser, self.config)
        self.folder.finish(pack_run(classifier, backbone, config), config, self.metrics)
        say(
            f"Trained in {self.metrics['fit_seconds']:.1f} s and {summary['steps']:,} steps; "
            f"saved in {self.folder.path}"
        )
        for name, result in reports.items():
            folded = f", in {sources.FOLDS} folds" * self.sources.is_folded
            print(f"{name} accuracy {result['accuracy']:.4f} on {result['rows']:,} rows{folded}")
        self._warn_of_guessing(classifier, counts)
        if self.config.plots:
            from torchsvm.cli.pictures import draw

            rows = self.datamodule.sets["train"] if backbone is None else None
            draw(self.folder.path, classifier, self.metrics, rows)

    def _warn_of_guessing(self, classifier: Classifier, counts: dict[str, torch.Tensor]) -> None:
        if not (counts or self.is_end_to_end):  # failing on its own rows, it will on any
            train = self.datamodule.sets["train"]
            rng = np.random.default_rng(self.settings.seed)
            some = np.sort(rng.choice(len(train), min(len(train), SAMPLED_ROWS), replace=False))
            batches = [train.take(some)]
            counts = {"training": confusion(classifier.predict, batches, len(classifier.classes))}
        for split, matrix in counts.items():
            if not beats_guessing(matrix):
                sizes = matrix[:-1].sum(1)
                label, share = classifier.classes[sizes.argmax()], sizes.max() / matrix.sum()
                warnings.warn(
                    f"on the {split} rows, the model is no better than guessing, beyond luck: "
                    f"always answering {label!r} scores {share:.4f}. Check the target and the "
                    "columns in use, or try torchsvm tune",
                    stacklevel=1,
                )

    def _batches(self, rows: Any) -> Iterable[Any]:
        """A split's batches as the SVM takes them."""
        backbone = self.network.backbone
        if isinstance(rows, Dataset):
            return through(backbone, Blocks(rows))
        return extract(backbone or torch.nn.Identity(), rows)

    def _confusion(self, classifier: Classifier, split: str, rows: Any) -> torch.Tensor:
        schema = self.sources.schema
        batches: Iterable[Any]
        if schema is None:  # a loader gives labels, not class indices
            batches = (
                (x, class_indices(y, classifier.classes)) for x, y, *_ in self._batches(rows)
            )
        elif split == "holdout":
            batches = self._batches(rows)
        else:
            batches = through(self.network.backbone, sources.as_streamed(self.data, split, schema))
        return confusion(classifier.predict, batches, len(classifier.classes))

    def _say(self, text: str) -> None:
        if self.trainer.is_global_zero:
            say(text)
