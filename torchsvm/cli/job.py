"""One training run, from a parsed config to a finished run folder."""

import gc
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from typing import Any

import torch
from jsonargparse import ArgumentParser, Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from torchsvm.classifier import Classifier
from torchsvm.cli import end_to_end, say, sources
from torchsvm.cli.config import DataSettings, NetworkSettings, dump
from torchsvm.cli.run_folder import RunFolder, shaped, through
from torchsvm.data import Dataset
from torchsvm.data.collect import class_indices
from torchsvm.evaluation import confusion, report
from torchsvm.nn.backbones import extract
from torchsvm.settings import Settings
from torchsvm.training import fitting
from torchsvm.training.checkpoints import AtomicCheckpointIO, Checkpoints, Stopped
from torchsvm.training.datamodule import Blocks, SVMDataModule
from torchsvm.training.module import SVMModule
from torchsvm.training.progress import Progress
from torchsvm.training.quiet import without_lightning_advice

NETWORK_EPOCHS = 10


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
        self.folder = RunFolder(config.out) if config.out else RunFolder.unused()

    def run(self) -> None:
        with without_lightning_advice():
            self.trainer = self._make_trainer()
            self.device = self.trainer.strategy.root_device
            if (
                self.config.resume
                and self.folder.metrics.exists()
                and not self.folder.checkpoint.exists()
            ):
                self._say(f"The run in {self.folder.path} has already finished.")
                return
            leads = self.trainer.is_global_zero
            if leads and self.folder.files() and not (self.config.resume or self.config.overwrite):
                raise FileExistsError(
                    f"{self.folder.path} already holds a run; pass --resume, --overwrite or "
                    "another --out"
                )
            self.prepare()
            started = time.perf_counter()
            module = self._module()
            if leads:
                self.folder.begin(dump(self.parser, self.config), keep=self.config.resume)
            classifier = self._train(module)
            self.metrics["fit_seconds"] = time.perf_counter() - started
            if leads:
                self._finish(classifier)

    def prepare(self) -> None:
        """Read the data. Nothing of an earlier run is touched until that has worked."""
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

    def _make_trainer(self) -> Trainer:
        options = self.built.trainer.as_dict()
        checkpoints = Checkpoints(self.folder.checkpoint, self.config.checkpoint_seconds)
        additions: dict[str, list[Any]] = {
            "callbacks": [self.progress, checkpoints],
            "plugins": [AtomicCheckpointIO()],
        }
        for name, ours in additions.items():
            given = options[name] or []
            options[name] = [*ours, *(given if isinstance(given, list) else [given])]
        options["enable_progress_bar"] = False  # Lightning's bar writes to stdout
        options["default_root_dir"] = options["default_root_dir"] or self.folder.path
        if self.is_end_to_end and options["max_epochs"] == options["max_steps"] == -1:
            options["max_epochs"] = NETWORK_EPOCHS
        try:
            return Trainer(**options)
        except MisconfigurationException as error:
            raise ValueError(str(error)) from None

    def _module(self) -> Any:
        if self.is_end_to_end:
            return end_to_end.network_module(self.settings, self.network, self.sources.train)
        module = SVMModule(**vars(self.settings))
        self.datamodule.setup()
        # Planning refuses bad settings, and should do so before an earlier run is overwritten.
        plan = module.plan_for(self.datamodule.sets["train"], self.datamodule.classes)
        self._say(f"Model: {plan.describe()}")
        return module

    def _train(self, module: Any) -> Classifier:
        resumes = self.config.resume and self.folder.checkpoint.exists()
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
            self.trainer.fit(module, **data, ckpt_path=checkpoint, weights_only=True)
        except Stopped:
            self._say(f"Stopped. To go on: torchsvm fit --out {self.folder.path} --resume")
            raise
        except SIGTERMException:  # before the first step; Lightning would exit with 0
            raise SystemExit(143) from None
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            # While DDP holds the group, gloo's threads outlive it, and can abort the exit.
            gc.collect()
            self.trainer.strategy.barrier()
            torch.distributed.destroy_process_group()
        if not self.is_end_to_end:
            return module.classifier
        svm = module.to(self.device).head_as_svm()
        about = {"model": "a head trained end to end", "steps": self.trainer.global_step}
        return Classifier(svm, list(range(svm.num_classes)), about=about)

    def _finish(self, classifier: Classifier) -> None:
        schema, backbone, scored = self.sources.schema, self.network.backbone, self.sources.scored
        if self.settings.probability:
            train, classes = self.datamodule.sets["train"], self.datamodule.classes
            calibrate = fitting.cross_validated_calibration
            classifier.calibration = calibrate(self.settings, train, classes, self.device)
        elif self.is_end_to_end:
            classifier.calibrate(self._batches(self.sources.validation or self.sources.train))
        classifier.about["has_backbone"] = backbone is not None
        if schema is not None:
            classifier.schema, classifier.classes = schema, schema.classes
        counts = {name: self._confusion(classifier, name, rows) for name, rows in scored.items()}
        if self.sources.is_folded:
            settings = replace(self.settings, probability=False)
            for train, held_out in sources.file_folds(self.data, settings.seed):
                trial = fitting.fit(settings, train, classifier.classes, self.device).classifier
                matrix = self._confusion(trial, "holdout", held_out)
                counts["holdout"] = counts.get("holdout", 0) + matrix
        reports = {name: report(matrix, classifier.classes) for name, matrix in counts.items()}
        summary = {key: classifier.about.get(key) for key in ("model", "steps", "converged")}
        summary |= {f"{name}_accuracy": result["accuracy"] for name, result in reports.items()}
        self.metrics = summary | self.metrics | reports | {"history": self.progress.history}
        self.folder.finish(dump(self.parser, self.config), classifier, backbone, self.metrics)
        if summary["converged"]:
            self.folder.checkpoint.unlink(missing_ok=True)
        say(
            f"Trained in {self.metrics['fit_seconds']:.1f} s and {summary['steps']:,} steps; "
            f"saved in {self.folder.path}"
        )
        for name, result in reports.items():
            folded = f", in {sources.FOLDS} folds" * self.sources.is_folded
            print(f"{name} accuracy {result['accuracy']:.4f} on {result['rows']:,} rows{folded}")
        if self.config.plots:
            from torchsvm.cli.pictures import draw

            rows = self.datamodule.sets["train"] if backbone is None else None
            draw(self.folder.path, classifier, self.metrics, rows)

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
