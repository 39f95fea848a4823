"""Checkpoints: Lightning's format, plus metadata on what the model is and what it was trained on."""

import io
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule

from syn2real.config import TRAINING_SECTIONS, ModelKind, Settings
from syn2real.console import print_message
from syn2real.errors import InputError, format_error
from syn2real.files import check_format_version, write_atomically

CHECKPOINT_FORMAT_VERSION = 5
METADATA_KEY = "syn2real"
# CheckpointMetadata field -> stored key, where they differ. The keys are a released format.
STORED_KEYS = {
    "dataset_fingerprint": "fingerprint",
    "mix_fingerprints": "mix",
    "split_counts": "splits",
    "synthetic_image_count": "synthetic_images",
    "source_scenes": "drew_on",
    "site_scenes": "site",
    "inherited_scenes": "inherited",
}
# Constructor parameter in formats 1 to 4 -> its current name.
RENAMED_HYPERPARAMETERS = {
    "framing": "preprocessing",
    "colours": "image_channels",
    "reads_range": "uses_range",
    "looks_once": "single_pass",
}
# The settings that earlier formats did not store, with the values that every model of those formats had.
IMPLIED_SETTINGS: dict[str, Any] = {
    "generator.network": "painter",
    "generator.image_px": 64,
    "detector.network": "small",
    "detector.use_real": True,
    "detector.use_range": False,
    "detector.look_once": False,
    "detector.sources": None,
    "detector.targets_file": None,
    "dataset.swath_m": 60.0,
    "dataset.subset_seed": None,
    "generator.weight_decay": 0.01,
    "detector.weight_decay": 0.05,
    "adaptation.control_share": 0.0,
    "adaptation.rendered_objects": 900,
    **dict.fromkeys(["dataset.chip_px", "dataset.only_class", "dataset.train_objects", "dataset.test_objects"]),
    **dict.fromkeys(["dataset.metres_per_px", "generator.epochs", "detector.epochs", "detector.threshold"]),
    **dict.fromkeys(["generator.class_path", "generator.init_args", "detector.class_path", "detector.init_args"]),
    # If one of these sections' defaults changes, its present value must be written here.
    **{
        name: value
        for name, value in Settings().get_model_settings("detector").items()
        if name.startswith(TRAINING_SECTIONS["detector"])
    },
}
# The `network` setting -> the settings that determine the shapes of its weights.
ARCHITECTURE_SETTINGS = {
    "painter": ("network", "channels"),
    "unet": ("network", "channels"),
    "dcgan": ("network", "channels", "image_px"),
    "dense": ("network", "backbone"),
    "small": ("network", "backbone"),
    "resnet50_fpn": ("network",),
}
CLASS_SPECIFIC_LAYERS = ("class_embedding", "box_predictor", "mask_fcn_logits")


@dataclass(frozen=True)
class CheckpointMetadata:
    """What a checkpoint records besides Lightning's state. A scene mapping is from file digest to file name.

    Attributes:
        kind: Generator or detector.
        settings: Those that determine the model, by dotted name.
        dataset_fingerprint: Digest of the real dataset.
        mix_fingerprints: Digest of each synthetic dataset, and of any targets file.
        classes: Class names.
        split_counts: Scenes, groups and objects in each split.
        synthetic_image_count: Images in the synthetic datasets, excluding a site's backgrounds.
        source_scenes: The labelled scenes that this run trained on.
        site_scenes: The unlabelled scenes that it was adapted to.
        inherited_scenes: The labelled scenes that its initial weights were trained on.
        resumed_from: ID of the checkpoint given to `--resume`.
        started_from: ID of the checkpoint that supplied the initial weights.
        earlier_steps: Optimiser steps behind those initial weights.
        planned_steps: Optimiser steps at which this run ends.
        run_id: The MLflow run.
        object_px: Median size of the training objects at working scale.
        metres_per_px: For a detector, the size of a pixel at working scale, if known.
        threshold: For a finished detector, the score chosen on validation scenes, or fixed in the settings.
        scores: By split, a finished detector's DetectionMetrics as a dictionary, or a generator's `metrics`.
        scene_hashes: Perceptual hashes of its "train", "validation" and "site" scenes. Empty before release 0.8,
            as are the fields below.
        validation_fingerprint: Digest of the validation split.
        other_settings: The experiment, and the `quality` and execution settings, for resuming.
        file_settings: What the experiment file set, so that resuming can tell a later edit of it.
        data_directory: Absolute path of the real dataset.
        mix_directories: Absolute path of each synthetic dataset.
    """

    kind: ModelKind
    settings: dict[str, Any]
    dataset_fingerprint: str
    mix_fingerprints: list[str]
    classes: list[str]
    split_counts: dict[str, dict[str, int]]
    synthetic_image_count: int
    source_scenes: dict[str, str]
    site_scenes: dict[str, str] = field(default_factory=dict)
    inherited_scenes: dict[str, str] = field(default_factory=dict)
    resumed_from: str | None = None
    started_from: str | None = None
    earlier_steps: int = 0
    planned_steps: int = 0
    run_id: str = ""
    object_px: float | None = None
    metres_per_px: float | None = None
    threshold: float | None = None
    scores: dict[str, dict[str, Any]] = field(default_factory=dict)
    scene_hashes: dict[str, dict[str, str]] = field(default_factory=dict)
    validation_fingerprint: str = ""
    other_settings: dict[str, Any] = field(default_factory=dict)
    file_settings: dict[str, Any] = field(default_factory=dict)
    data_directory: str | None = None
    mix_directories: list[str] = field(default_factory=list)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> CheckpointMetadata:
        """Read the stored form of any format, filling in the settings that it lacks.

        Args:
            stored: The checkpoint's `syn2real` entry.
        """
        keys = {attribute.name: STORED_KEYS.get(attribute.name, attribute.name) for attribute in fields(cls)}
        values = {name: stored[key] for name, key in keys.items() if key in stored}
        sections = "dataset", stored["kind"], *TRAINING_SECTIONS[stored["kind"]]
        implied = {key: value for key, value in IMPLIED_SETTINGS.items() if key.startswith(sections)}
        return cls(**values | {"settings": implied | stored["settings"]})

    @property
    def identity(self) -> dict[str, Any]:
        """What determines a job's result. The keys are stored in its directory's manifest."""
        initial = {"starting weights": self.started_from} if self.started_from else {}
        return self.settings | {"dataset": self.dataset_fingerprint, "mix": self.mix_fingerprints} | initial

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, in the current format."""
        values = {STORED_KEYS.get(name, name): value for name, value in asdict(self).items()}
        return {"format": CHECKPOINT_FORMAT_VERSION} | values


@dataclass
class Checkpoint:
    """A checkpoint that a command wrote.

    Attributes:
        name: Its path or registry URI, for messages.
        content: Lightning's state. Its `state_dict` holds the averaged weights.
        metadata: What the model is and what it was trained on.
    """

    name: str
    content: dict[str, Any]
    metadata: CheckpointMetadata

    @classmethod
    def read(cls, path: Path, kind: ModelKind | None, display_name: object = None) -> Checkpoint:
        """Read a checkpoint of any released format.

        Args:
            path: The file.
            kind: If given, a checkpoint of the other kind is refused.
            display_name: Used in messages instead of `path`.
        """
        name = display_name or path
        if not path.is_file():
            raise InputError(f"{name}: no such checkpoint file")
        try:
            # `weights_only` prevents unpickling from running code.
            content = torch.load(path, "cpu", weights_only=True) if zipfile.is_zipfile(path) else None
        except pickle.UnpicklingError, RuntimeError, EOFError:
            content = None
        if not isinstance(content, dict):
            raise InputError(f"{name}: not a syn2real checkpoint, or a damaged one")
        if METADATA_KEY not in content:
            raise InputError(
                f"{name}: not a syn2real checkpoint; commands take only those that `train`, `run` or `study` wrote"
            )
        stored = content.pop(METADATA_KEY)
        check_format_version(path, stored["format"], CHECKPOINT_FORMAT_VERSION)
        if kind not in (None, stored["kind"]):
            raise InputError(f"{name}: is a {stored['kind']}, and a {kind} is needed")
        content["hyper_parameters"] = migrate_hyperparameters(content["hyper_parameters"])
        if anchors := content["hyper_parameters"].get("anchors"):  # formats 1 to 4 have the size nowhere else
            stored["object_px"] = stored.get("object_px") or anchors["sizes"][1]
        return cls(str(name), content, CheckpointMetadata.from_dict(stored))

    @property
    def settings(self) -> Settings:
        """The stored settings, with defaults for the sections that the model does not use."""
        return Settings.from_flat(self.metadata.settings)

    @property
    def step(self) -> int:
        """The number of optimiser steps that its run has completed."""
        return self.content["global_step"]

    @property
    def is_finished(self) -> bool:
        """Whether its run has no steps left."""
        return self.step >= self.metadata.planned_steps

    @property
    def is_smoke(self) -> bool:
        """Whether it only checks an installation."""
        return bool(self.metadata.other_settings.get("smoke"))

    @property
    def id(self) -> str:
        """The ID of its run, followed by its step if that run was unfinished."""
        return self.metadata.run_id if self.is_finished else f"{self.metadata.run_id} at step {self.step}"

    @property
    def training_scenes(self) -> dict[str, str]:
        """File digest to file name, of every labelled scene that its weights were trained on."""
        return self.metadata.inherited_scenes | self.metadata.source_scenes

    @property
    def inherited_hashes(self) -> dict[str, str]:
        """If its initial weights were trained on other scenes, its "train" hashes except those of `source_scenes`."""
        source_scenes, hashes = self.metadata.source_scenes, self.metadata.scene_hashes.get("train", {})
        if self.metadata.inherited_scenes.keys() <= source_scenes.keys():
            return {}
        return {digest: text for digest, text in hashes.items() if digest not in source_scenes}

    @property
    def threshold(self) -> float:
        """A finished detector's default minimum score."""
        if self.metadata.threshold is None:
            raise InputError(f"{self.name}: was saved during training and has no threshold; use detector.ckpt")
        return self.metadata.threshold

    def create_module[Module: LightningModule](self, module_class: type[Module]) -> Module:
        """Construct the model and load its weights, as `load_weights` does.

        Args:
            module_class: The class that was trained.
        """
        try:
            return self.load_weights(module_class(**self.content["hyper_parameters"]))
        except (TypeError, RuntimeError) as error:
            if not self.metadata.settings[f"{self.metadata.kind}.class_path"]:
                raise
            raise InputError(
                f"{self.name}: does not fit the current code of {module_class.__name__}: {format_error(error)}"
            ) from None

    def load_weights[Module: LightningModule](self, module: Module) -> Module:
        """Load the averaged weights, and return the module in evaluation mode, on the GPU if there is one.

        Args:
            module: A model with the same architecture.
        """
        module.load_state_dict(self.content["state_dict"])
        return module.eval().to("cuda" if torch.cuda.is_available() else "cpu")

    def load_initial_weights(self, module: LightningModule, settings: Settings) -> None:
        """Initialise a new model from the averaged weights. Class-specific layers are copied only for equal classes.

        Args:
            module: The new model.
            settings: Its settings, which must give the same architecture.
        """
        kind, stored_settings, new_settings = self.metadata.kind, self.metadata.settings, settings.to_flat_dict()
        for key in (f"{kind}.{name}" for name in ARCHITECTURE_SETTINGS[stored_settings[f"{kind}.network"]]):
            if stored_settings[key] != new_settings[key]:
                raise InputError(
                    f"{self.name}: has {key} {stored_settings[key]}, not {new_settings[key]}, so its weights do not fit"
                )
        state, stored_state = module.state_dict(), self.content["state_dict"]
        weights = {name: value for name, value in stored_state.items() if name in state}
        if stored_settings[key := f"{kind}.class_path"] != new_settings[key] and len(weights) < len(stored_state):
            raise InputError(
                f"{self.name}: has {key} {stored_settings[key]}, whose layers {type(module).__name__} lacks, "
                "so its weights do not fit"
            )
        stored_classes, classes = self.content["hyper_parameters"].get("classes"), module.hparams.get("classes")
        if stored_classes != classes:
            print_message(
                f"{self.name} has the classes {stored_classes}, not {classes}, "
                "so the class-specific layers are reinitialised"
            )
            weights = {
                name: value
                for name, value in weights.items()
                if not any(layer in name for layer in CLASS_SPECIFIC_LAYERS)
            }
        for name, value in weights.items():
            if value.shape != state[name].shape:
                raise InputError(
                    f"{self.name}: parameter {name} has shape {tuple(value.shape)}, "
                    f"but the new model's has {tuple(state[name].shape)}; check the image channels and the classes"
                )
        module.load_state_dict(state | weights)

    def interpolate_weights(self, other: Checkpoint, other_fraction: float) -> None:
        """Replace the averaged weights by a weighted mean of two models' weights.

        Args:
            other: The checkpoint that this one was fine-tuned from. Weights of unrelated models cannot be averaged.
            other_fraction: The weight of `other` in the mean.
        """
        for name, value in self.content["state_dict"].items():
            if value.is_floating_point():
                value.lerp_(other.content["state_dict"][name], other_fraction)

    def write(self, path: Path) -> None:
        """Write the checkpoint atomically, in the current format.

        Args:
            path: The file to write.
        """
        save_atomically(self.content | {METADATA_KEY: self.metadata.to_dict()}, path)


def migrate_hyperparameters(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's constructor parameters under their current names.

    Args:
        stored: Its `hyper_parameters`, in any format.
    """
    # Earlier detectors lack these parameters, whose defaults have since changed.
    implied = {"architecture": "small", "single_pass": False} if "anchors" in stored else {}
    return implied | {RENAMED_HYPERPARAMETERS.get(name, name): value for name, value in stored.items()}


def save_atomically(content: dict[str, Any], path: Path) -> None:
    """Save with torch, replacing `path` only once the new file is complete.

    Args:
        content: What to save.
        path: The file to write.
    """
    torch.save(content, buffer := io.BytesIO())  # writing directly to a full disk, torch.save does not report the cause
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())
