"""What `train` does for every model: locking its directory, tracking its run, resuming and registering."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from lightning import LightningModule

from syn2real.commands.resuming import check_resumable
from syn2real.config import EXECUTION_SETTINGS, ModelKind, Settings, flatten_mapping
from syn2real.console import print_message
from syn2real.datamodules.base import BaseDataModule
from syn2real.datamodules.composites import CompositeSampler
from syn2real.datasets.leakage import check_content_unseen, compute_training_hashes
from syn2real.datasets.splits import check_holdout_unseen, get_training_scenes
from syn2real.errors import InputError
from syn2real.files import lock_output_directory
from syn2real.models.loading import create_callbacks
from syn2real.structures.scenes import SceneCollection
from syn2real.synthesis.targets import hash_targets, read_targets
from syn2real.tracking.inputs import list_training_inputs, log_inputs
from syn2real.tracking.registry import register_checkpoint
from syn2real.tracking.runs import Run, track_run
from syn2real.tracking.system import log_system_metrics
from syn2real.training.checkpoints import IMPLIED_SETTINGS, Checkpoint, CheckpointMetadata
from syn2real.training.distributed import DistributedContext
from syn2real.training.fit import FitTask

VALIDATION_COUNT = 4
MAX_RUN_NAME_LENGTH = 200


@dataclass(frozen=True)
class TrainingJob:
    """The training of one model.

    Attributes:
        kind: Generator or detector.
        settings: The settings.
        dataset: The real data.
        output_directory: Receives `<kind>.ckpt`, and a `<kind>` directory of intermediate files.
        mix: Synthetic datasets, for a detector.
        resume: A checkpoint whose training continues.
        parent_run_id: The MLflow run that this one is a child of.
        run_name: The name of the MLflow run. By default, the model's with its data and seed.
        model_name: The name in the model registry. By default, the one in the settings.
        initial: A checkpoint that supplies the initial weights, with a new optimiser and schedule.
        initial_fraction: The weight of `initial` in the final average of its weights and the trained ones.
        context: The ranks that train the model.
        file_settings: What the experiment file set, by dotted name.
    """

    kind: ModelKind
    settings: Settings
    dataset: SceneCollection
    output_directory: Path
    mix: list[SceneCollection] = field(default_factory=list)
    resume: Checkpoint | None = None
    parent_run_id: str | None = None
    run_name: str | None = None
    model_name: str | None = None
    initial: Checkpoint | None = None
    initial_fraction: float = 0.0
    context: DistributedContext = field(default_factory=DistributedContext)
    file_settings: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        model_settings, world_size = self.model_settings, self.context.world_size
        if self.dataset.is_optical and model_settings.network not in ("unet", "dcgan"):
            raise InputError(
                f"{self.dataset.directory}: SUIM can only train a generator whose network is unet or dcgan"
            )
        if self.kind == "detector" and not (model_settings.use_real or model_settings.sources or self.mix):
            raise InputError("detector.use_real: is false, and there is no --mix to train on")
        if model_settings.batch_size % world_size:
            raise InputError(
                f"{self.kind}.batch_size: {model_settings.batch_size} is not divisible by {world_size} devices"
            )
        trainer = self.settings.trainer
        if model_settings.network == "dcgan" and (
            trainer.accumulate_grad_batches > 1 or trainer.gradient_clip_val or trainer.early_stopping_patience
        ):
            raise InputError("trainer: a DCGAN has no gradient accumulation, clipping or early stopping")
        create_callbacks(self.settings)  # reports an invalid one before any training
        if self.initial:
            check_holdout_unseen(self.initial.name, self.initial.training_scenes, self.dataset)
            if self.initial.metadata.dataset_fingerprint != self.dataset.compute_fingerprint():
                held_out = self.dataset.get_split("validation") + self.dataset.get_split("test")
                check_content_unseen(self.initial.name, self.initial.metadata.scene_hashes, self.dataset, held_out)

    @property
    def model_settings(self) -> Any:
        """The section of the settings for `kind`."""
        return getattr(self.settings, self.kind)

    @property
    def datamodule_options(self) -> dict[str, Any]:
        """The arguments that every DataModule takes after the dataset."""
        return {
            "batch_size": self.model_settings.batch_size,
            "seed": self.settings.seed,
            "num_workers": self.settings.trainer.num_workers,
            "dataset_settings": asdict(self.settings.dataset),
        }

    @property
    def directory(self) -> Path:
        """The directory of intermediate files and figures."""
        return self.output_directory / self.kind

    @property
    def checkpoint_path(self) -> Path:
        """The finished model."""
        return self.output_directory / f"{self.kind}.ckpt"

    @property
    def last_checkpoint_path(self) -> Path:
        """The most recent checkpoint during training."""
        return self.directory / "last.ckpt"

    @contextmanager
    def track(
        self, module: LightningModule, datamodule: BaseDataModule, **data_metadata: Any
    ) -> Iterator[tuple[Run, CheckpointMetadata]]:
        """Lock the directory and open the MLflow run. The body must write `checkpoint_path`, which is then registered.

        Args:
            module: The model, whose hyperparameters are logged.
            datamodule: Its data, with the datasets built.
            data_metadata: Fields of CheckpointMetadata that the caller measured on the data.
        """
        metadata = self._create_metadata(len(datamodule.train_dataset), data_metadata)
        if self.resume:
            check_resumable(self.resume, metadata)
        identity = metadata.identity | {"checkpoint to resume": metadata.resumed_from}
        params, name = _get_params(metadata, module, datamodule), self.model_name or self.model_settings.name
        inputs = list_training_inputs(self.dataset, self.mix, metadata)
        data_names = " + ".join(item.name for item in inputs)
        run_name = self.run_name or f"{f'{name}: {data_names}'[:MAX_RUN_NAME_LENGTH]}, seed {self.settings.seed}"
        description = f"{self.model_settings.network} {self.kind} of {', '.join(metadata.classes)}. Data: {data_names}."
        if self.initial_fraction:
            identity["adaptation.control_share"] = params["adaptation.control_share"] = self.initial_fraction
        output_paths, run_state_path = (
            [self.checkpoint_path, self.last_checkpoint_path],
            self.directory / ".mlflow.json",
        )
        with (
            lock_output_directory(self.directory, "train", identity, output_paths, IMPLIED_SETTINGS),
            track_run(run_state_path, run_name, self.settings.experiment, params, self.parent_run_id) as run,
        ):
            run.log_config(asdict(self.settings) | {"model": self.kind})
            log_inputs(run, inputs)
            if origin := self.resume or self.initial:
                run.link_run("Resumed from" if self.resume else "Started from the weights of", origin.metadata.run_id)
            try:
                yield run, replace(metadata, run_id=run.id)
            except KeyboardInterrupt, SystemExit:
                if self.last_checkpoint_path.exists() and not self.checkpoint_path.exists():
                    print_message(register_checkpoint(run, name, self.last_checkpoint_path, ("last",), description))
                raise
            print_message(register_checkpoint(run, name, self.checkpoint_path, ("best", "last"), description))

    def fit(
        self,
        module: LightningModule,
        datamodule: BaseDataModule,
        run: Run,
        metadata: CheckpointMetadata,
        on_validation: Callable[[int], None],
    ) -> Checkpoint:
        """Train from the last checkpoint, if there is one, and return the final checkpoint.

        Args:
            module: The model. On return it has the final weights, and is in evaluation mode.
            datamodule: Its data, with the datasets built.
            run: From `track`.
            metadata: From `track`.
            on_validation: Called with the step at each validation, with the EMA weights loaded.
        """
        path = self.last_checkpoint_path
        if self.resume and not path.exists():
            self.resume.write(path)
        if steps := range(Checkpoint.read(path, self.kind).step if path.exists() else 0, metadata.planned_steps):
            if steps.start:
                print_message(f"Continuing the {self.kind} from step {steps.start}")
            task = FitTask(
                module,
                datamodule,
                steps,
                path,
                self.settings.seed,
                metadata,
                run.logger,
                VALIDATION_COUNT,
                self.settings.trainer,
                create_callbacks(self.settings),
            )
            self.context.broadcast(task)
            with log_system_metrics(run.logger):
                task(self.context, on_validation)
        checkpoint = Checkpoint.read(path, self.kind)
        if checkpoint.step < metadata.planned_steps:
            print_message(f"Stopped early, at step {checkpoint.step} of {metadata.planned_steps}")
        # The stored metadata may name a run that has since been deleted.
        checkpoint.metadata = replace(metadata, planned_steps=checkpoint.step)
        if self.initial and self.initial_fraction:
            checkpoint.interpolate_weights(self.initial, self.initial_fraction)
        checkpoint.load_weights(module)
        on_validation(checkpoint.step)  # outside the fit, so that a job stopped after its last step has it too
        return checkpoint

    def _create_metadata(self, epoch_size: int, data_metadata: dict[str, Any]) -> CheckpointMetadata:
        epochs = self.model_settings.epochs
        batch_size = self.model_settings.batch_size * self.settings.trainer.accumulate_grad_batches
        targets_file = getattr(self.model_settings, "targets_file", None)
        target_digests = [hash_targets(read_targets(Path(targets_file)))] if targets_file else []
        origin = self.initial or self.resume
        metadata = CheckpointMetadata(
            kind=self.kind,
            settings=self.settings.get_model_settings(self.kind),
            dataset_fingerprint=self.dataset.compute_fingerprint(),
            mix_fingerprints=[dataset.compute_fingerprint() for dataset in self.mix] + target_digests,
            classes=self.dataset.classes,
            split_counts=self.dataset.summarize_splits(),
            synthetic_image_count=sum(len(dataset.scenes) for dataset in self.mix if not dataset.is_background),
            source_scenes=get_training_scenes(self.dataset),
            site_scenes={digest: name for dataset in self.mix for digest, name in dataset.site_scenes.items()},
            resumed_from=self.resume.id if self.resume else None,
            planned_steps=math.ceil(epochs * epoch_size / batch_size) if epochs else self.model_settings.steps,
            scene_hashes=compute_training_hashes(
                self.dataset, self.mix, origin.metadata.scene_hashes if origin else {}
            ),
            validation_fingerprint=replace(
                self.dataset, scenes=self.dataset.get_split("validation")
            ).compute_fingerprint(),
            other_settings={
                name: value
                for name, value in self.settings.to_flat_dict().items()
                if name.startswith(("experiment", "quality.", *EXECUTION_SETTINGS))
            },
            file_settings=self.file_settings,
            data_directory=str(self.dataset.directory.resolve()) if self.dataset.scenes else None,
            mix_directories=[str(dataset.directory.resolve()) for dataset in self.mix],
            **data_metadata,
        )
        if self.initial:
            earlier_steps = self.initial.step + self.initial.metadata.earlier_steps
            return replace(
                metadata,
                started_from=self.initial.id,
                earlier_steps=earlier_steps,
                inherited_scenes=self.initial.training_scenes,
            )
        if self.resume:
            stored = self.resume.metadata
            return replace(
                metadata,
                started_from=stored.started_from,
                earlier_steps=stored.earlier_steps,
                inherited_scenes=stored.inherited_scenes,
            )
        return metadata


def _get_params(metadata: CheckpointMetadata, module: LightningModule, datamodule: BaseDataModule) -> dict[str, Any]:
    params = metadata.settings | flatten_mapping({"model": module.hparams, "splits": metadata.split_counts})
    params |= {
        "fingerprint": metadata.dataset_fingerprint,
        "resumed_from": metadata.resumed_from,
        "synthetic_images": metadata.synthetic_image_count,
        "mix_fingerprints": metadata.mix_fingerprints,
        "optimiser_steps": metadata.planned_steps + metadata.earlier_steps,
    }
    if isinstance(chips := getattr(datamodule.train_dataset, "factory", None), CompositeSampler):
        params |= {f"sampling.{name}": getattr(chips, name) for name in ("object_fraction", "sprite_probability")}
    if metadata.started_from:
        params |= {"started_from": metadata.started_from, "site_images": len(metadata.site_scenes)}
    return params
