"""The base class of detectors: Lightning's hooks around a `forward` with torchvision's detection interface."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, distributed, nn

from syn2real.datamodules.base import BaseDataModule, InputSpec
from syn2real.datamodules.chips import Target
from syn2real.datamodules.sonar import SceneImage
from syn2real.inference.tiled import predict_image, to_instances
from syn2real.metrics.detection import MIN_EVALUATED_SCORE, evaluate_detections
from syn2real.models.base import BaseModule
from syn2real.structures.scenes import Instance, Scene
from syn2real.training.optim import create_adamw_with_cosine
from syn2real.training.precision import create_autocast
from syn2real.transforms.preprocessing import PreprocessingConfig

DetectionBatch = list[tuple[Tensor, Target]]
Detections = dict[str, Tensor]


class Prediction:
    """The contacts in one image. It is not a dataclass, which Lightning would try to rebuild.

    Args:
        path: The image's file.
        contacts: Each has a `box` in the file's pixels, a `label`, a `score` and a `mask`. Best score first.
    """

    def __init__(self, path: Path, contacts: list[Instance]) -> None:
        self.path, self.contacts = path, contacts

    def __repr__(self) -> str:
        return f"Prediction({self.path}, {len(self.contacts)} contacts)"


class Detector(BaseModule):
    """A detector that trains on chips and predicts on whole images. A subclass implements `forward`.

    As in torchvision, `forward(images, targets)` returns a dictionary of losses, and `forward(images)` returns a
    dictionary per image of `boxes`, `labels` (from 1), `scores` and optionally `masks`. Without masks, a detection's
    mask is its box. Images are a list of (C, H, W) tensors from 0 to 1, of any size.

    Args:
        classes: Class names.
        preprocessing: How scenes are scaled and mirrored. By default they are not scaled. `from_datamodule` fits it.
        chip_px: Side of a training chip, and the overlap of tiles in prediction. `from_datamodule` fits it.
        learning_rate: Peak of the AdamW schedule.
        uses_range: Whether images have a second channel, of range from the nadir.
        single_pass: Whether whole-image prediction omits test-time augmentation.
        weight_decay: AdamW's weight decay.

    Attributes:
        threshold: The score at which `test_step` measures precision and recall. `syn2real.load_model` sets it to the
            threshold chosen in training.
    """

    threshold = 0.5

    def __init__(
        self,
        classes: Sequence[str],
        preprocessing: Mapping[str, Any] | None = None,
        chip_px: int = 80,
        learning_rate: float = 2e-3,
        uses_range: bool = False,
        single_pass: bool = False,
        weight_decay: float = 0.05,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.classes, self.chip_px, self.learning_rate = list(classes), chip_px, learning_rate
        self.preprocessing = PreprocessingConfig.from_dict(preprocessing or {"scale": 1.0})
        self.uses_range, self.single_pass, self.weight_decay = uses_range, single_pass, weight_decay
        self._test_results: dict[Path, tuple[Scene, Scene]] = {}

    @classmethod
    def from_datamodule(cls, datamodule: BaseDataModule, **hparams: Any) -> Self:
        """Create a model for a DataModule's classes, scale and object sizes.

        Args:
            datamodule: A SonarDataModule or MixedDataModule.
            hparams: Constructor parameters, which take precedence.
        """
        input_spec = datamodule.fit_input_spec("detection")
        assert input_spec.preprocessing
        fitted: dict[str, Any] = {
            "classes": list(input_spec.classes),
            "preprocessing": input_spec.preprocessing.to_dict(),
            "chip_px": input_spec.size[0],
        }
        return cls(**fitted | hparams)

    @property
    def input_spec(self) -> InputSpec:
        """Lists of (chip, target) pairs."""
        return InputSpec(
            "detection", (self.chip_px, self.chip_px), 1 + self.uses_range, tuple(self.classes), self.preprocessing
        )

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        """Return AdamW with a warm-up and a cosine decay over the Trainer's steps."""
        return create_adamw_with_cosine(self, self.learning_rate, self.weight_decay)

    def training_step(self, batch: DetectionBatch) -> Tensor:
        """Return and log `train/loss`, and log its terms.

        Args:
            batch: (chip, target) pairs.
        """
        return self._log_losses("train", batch)

    def validation_step(self, batch: DetectionBatch) -> None:
        """Log `validation/loss` and its terms.

        Args:
            batch: (chip, target) pairs.
        """
        # torchvision computes losses only in training mode, in which batch norm would update its statistics.
        with set_training_mode(self, True):
            for layer in self.modules():
                if hasattr(layer, "running_mean"):
                    layer.eval()
            self._log_losses("validation", batch)

    def test_step(self, batch: list[SceneImage]) -> None:
        """Predict on whole labelled scenes. The metrics are logged under `test/` at the end of the epoch.

        Args:
            batch: Scenes and their pixels.
        """
        for image, prediction in zip(batch, self.predict_step(batch), strict=True):
            self._test_results[image.scene.path] = image.scene, replace(image.scene, instances=prediction.contacts)

    def on_test_epoch_end(self) -> None:
        """Log the metrics of all scenes together. A scene that DDP repeats on two ranks counts once."""
        results_by_rank, self._test_results = [self._test_results] * self.trainer.world_size, {}
        if self.trainer.world_size > 1:
            distributed.all_gather_object(results_by_rank, results_by_rank[0])
        results = {path: pair for rank_results in results_by_rank for path, pair in rank_results.items()}
        targets, predictions = map(list, zip(*results.values(), strict=True))
        metrics = evaluate_detections(targets, predictions, self.threshold).metrics | {"threshold": self.threshold}
        self.log_dict({f"test/{name}": value for name, value in metrics.items()})

    def predict_step(self, batch: list[SceneImage]) -> list[Prediction]:
        """Return the contacts in each whole image, from a score of 0.01.

        Args:
            batch: Scenes and their pixels.
        """
        return [
            Prediction(
                image.scene.path, predict_image(self, image.pixels, image.scene.is_waterfall, MIN_EVALUATED_SCORE)
            )
            for image in batch
        ]

    @torch.no_grad()
    def predict_tile(self, tile: np.ndarray, min_score: float, with_masks: bool) -> list[Instance]:
        """Return the detections in one tile. The model must be in evaluation mode.

        Args:
            tile: uint8 at working scale, of shape (H, W), or (H, W, 2) if `uses_range`.
            min_score: The lowest score returned.
            with_masks: Whether the detections need masks.
        """
        image = torch.tensor(np.atleast_3d(tile), device=self.device).permute(2, 0, 1) / 255
        with create_autocast(self.device):
            detections = self._detect(image, min_score, with_masks)
        arrays = {
            name: (values if name == "labels" else values.float()).cpu().numpy() for name, values in detections.items()
        }
        return to_instances(arrays, self.classes)

    def _detect(self, image: Tensor, min_score: float, with_masks: bool) -> Detections:
        (detections,) = self([image])
        is_kept = detections["scores"] >= min_score
        kept = {
            name: detections[name][is_kept] for name in ("boxes", "labels", "scores", "masks") if name in detections
        }
        masks = kept.pop("masks", torch.ones(len(kept["boxes"]), 1, 1))
        return kept | ({"masks": masks} if with_masks else {})

    def compute_losses(self, batch: Any, is_augmented: bool = True) -> tuple[dict[str, Tensor], int]:
        """Return the losses of a batch by name, and its number of chips.

        Args:
            batch: (chip, target) pairs.
            is_augmented: Whether to apply any augmentation that runs on the device.
        """
        return self([chip for chip, _ in batch], [target for _, target in batch]), len(batch)

    def _log_losses(self, stage: str, batch: DetectionBatch) -> Tensor:
        losses, chip_count = self.compute_losses(batch, stage == "train")
        total = torch.stack(list(losses.values())).sum()
        terms = {f"{stage}/loss_{name.removeprefix('loss_')}": value for name, value in losses.items()}
        self.log_dict({f"{stage}/loss": total, **terms}, batch_size=chip_count, sync_dist=stage == "train")
        return total


@contextmanager
def set_training_mode(module: nn.Module, is_training: bool) -> Iterator[None]:
    """Set a module's mode, and afterwards restore the mode of each of its submodules.

    Args:
        module: The module.
        is_training: True for training mode, False for evaluation mode.
    """
    previous_modes = [(layer, layer.training) for layer in module.modules()]
    module.train(is_training)
    try:
        yield
    finally:
        for layer, was_training in previous_modes:
            layer.training = was_training
