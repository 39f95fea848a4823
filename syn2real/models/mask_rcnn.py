"""Mask R-CNN as a LightningModule."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from syn2real.config import ANCHOR_NETWORK_DEFAULTS, DetectorNetwork, DetectorSettings
from syn2real.datamodules.base import BaseDataModule, InputSpec
from syn2real.datamodules.chips import Target
from syn2real.datamodules.composites import REAL_SLOT_COUNT
from syn2real.datamodules.sonar import SonarDataModule
from syn2real.errors import InputError
from syn2real.metrics.detection import MIN_EVALUATED_SCORE
from syn2real.models.backbone import load_backbone_weights
from syn2real.models.dense import SYNTHETIC_BOX_WEIGHT, DenseMaskRCNN, DenseTargets
from syn2real.models.detection_networks import build_resnet50_fpn, build_small_network, fit_anchors, load_coco_weights
from syn2real.models.detector import Detections, Detector, set_training_mode
from syn2real.synthesis.compositing import ChipBatch, composite_batch
from syn2real.training.precision import cast_outputs_to_float32

DEFAULT_ANCHORS = {"sizes": [12.0, 20.0, 36.0], "ratios": [0.4, 0.8]}  # for objects of about 20 px, shadow included
MIN_DENSE_CHIP_PX = 96
MAX_GRADIENT_NORM = 5.0


class MaskRCNN(Detector):
    """Mask R-CNN with the paper's mask loss. Weights start at random; `from_datamodule` loads pretrained ones.

    Args:
        classes: Class names.
        preprocessing: How scenes are scaled and mirrored. By default they are not scaled. `from_datamodule` fits it.
        anchors: For `small`, anchor `sizes` in pixels and `ratios` of height to width. `from_datamodule` fits them.
        chip_px: Side of a training chip, a multiple of 16, and the overlap of tiles. `from_datamodule` fits it.
        backbone: A timm convolutional network. By default ConvNeXt-Atto for `dense`, and ResNet-18 for `small`.
        learning_rate: Peak of the AdamW schedule.
        architecture: `dense` proposes boxes from a centre heatmap, and `small` from anchors. `resnet50_fpn` is the
            paper's.
        uses_range: Whether images have a second channel, of range from the nadir. Not for `resnet50_fpn`.
        single_pass: Whether whole-image prediction omits test-time augmentation.
        object_px: For `dense`, the median size of an object. `from_datamodule` fits it.
        weight_decay: AdamW's weight decay.
    """

    def __init__(
        self,
        classes: Sequence[str],
        preprocessing: Mapping[str, Any] | None = None,
        anchors: Mapping[str, Sequence[float]] | None = None,
        chip_px: int = MIN_DENSE_CHIP_PX,
        backbone: str | None = None,
        learning_rate: float = DetectorSettings.learning_rate,
        architecture: DetectorNetwork = "dense",
        uses_range: bool = False,
        single_pass: bool = True,
        object_px: float = 20.0,
        weight_decay: float = DetectorSettings.weight_decay,
    ) -> None:
        super().__init__(classes, preprocessing, chip_px, learning_rate, uses_range, single_pass, weight_decay)
        self.architecture, backbone = architecture, backbone or get_default_backbone(architecture)
        network: Any
        if architecture == "dense":
            network = DenseMaskRCNN(backbone, len(classes), object_px, uses_range)
        elif architecture == "small":
            network = build_small_network(backbone, len(classes), anchors or DEFAULT_ANCHORS, uses_range)
        elif architecture == "resnet50_fpn" and not uses_range:
            network = build_resnet50_fpn(len(classes))
        else:
            raise InputError(
                f"MaskRCNN: architecture must be dense, small, or resnet50_fpn without uses_range; got {architecture!r}"
            )
        network.backbone.to(memory_format=torch.channels_last)
        if architecture != "dense":
            cast_outputs_to_float32(
                network.backbone, network.rpn.head, network.roi_heads.box_predictor, network.roi_heads.mask_predictor
            )
        self.network = network

    @classmethod
    def from_datamodule(
        cls, datamodule: BaseDataModule, pretrained: bool = True, backbone_file: str | None = None, **hparams: Any
    ) -> Self:
        """Create a model for a DataModule's classes, scale and object sizes, from pretrained weights.

        Args:
            datamodule: A SonarDataModule or MixedDataModule.
            pretrained: Whether to download the published weights: COCO for `resnet50_fpn`, and otherwise ImageNet.
            backbone_file: A local copy of those weights.
            hparams: Constructor parameters, which take precedence. `uses_range` defaults to true for waterfalls.
        """
        input_spec = datamodule.fit_input_spec("detection")
        assert isinstance(datamodule, SonarDataModule) and input_spec.preprocessing
        architecture = hparams.get("architecture", "dense")
        backbone = hparams.get("backbone") or get_default_backbone(architecture)
        weights = load_pretrained_weights(architecture, backbone, pretrained, backbone_file)
        has_range = input_spec.preprocessing.has_fixed_shadow_direction and not getattr(
            datamodule, "uses_whole_images", False
        )
        fitted: dict[str, Any] = {"uses_range": has_range and architecture != "resnet50_fpn"}
        if architecture == "dense":
            fitted |= {"object_px": datamodule.object_px, "chip_px": max(MIN_DENSE_CHIP_PX, input_spec.size[0])}
        else:
            fitted["anchors"] = fit_anchors(datamodule.train_sampler.instances)
        model = super().from_datamodule(datamodule, **fitted | hparams | {"backbone": backbone})
        model.network.load_state_dict(model.network.state_dict() | weights)
        return model

    @property
    def input_spec(self) -> InputSpec:
        """ChipBatches for `dense`, and otherwise lists of (chip, target) pairs."""
        return replace(super().input_spec, is_composited=self.architecture == "dense")

    def forward(
        self,
        images: Sequence[Tensor] | Tensor,
        targets: list[Target] | None = None,
        min_score: float | Tensor = MIN_EVALUATED_SCORE,
        with_masks: bool = True,
    ) -> Any:
        """Return a dictionary of losses if there are targets, and otherwise the detections in each image.

        Detections are `boxes` (K, 4), `labels` (K,) from 1, `scores` (K,) and `masks` (K, 28, 28). A mask holds
        probabilities, and is stretched over its box.

        Args:
            images: (C, H, W) tensors from 0 to 1, at working scale. A missing range channel counts as unknown range.
            targets: The `boxes`, `labels` and `masks` of each image. They need training mode.
            min_score: The lowest score returned.
            with_masks: Whether to compute masks.
        """
        if self.uses_range and not torch.jit.is_tracing():
            images = [pad(image, (0, 0, 0, 0, 0, 2 - len(image))) for image in images]
        with set_training_mode(self.network, False) if targets is None and self.network.training else nullcontext():
            if self.architecture != "dense":
                return self.network(list(images), targets, min_score, with_masks)
            if targets is not None:
                return self.network.compute_losses(*_stack_examples(list(images), targets))
            return [self.network.detect_objects(image, min_score, with_masks) for image in images]

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Clip the gradients of `dense`, whose loss spikes on a batch with few objects, unless the Trainer does.

        Args:
            optimizer: Unused.
        """
        if self.architecture == "dense" and not self.trainer.gradient_clip_val:
            torch.nn.utils.clip_grad_norm_(self.parameters(), MAX_GRADIENT_NORM, foreach=True)

    def _detect(self, image: Tensor, min_score: float, with_masks: bool) -> Detections:
        return self([image], min_score=min_score, with_masks=with_masks)[0]

    def compute_losses(self, batch: Any, is_augmented: bool = True) -> tuple[dict[str, Tensor], int]:
        """Return the losses of a batch by name, and its number of chips.

        Args:
            batch: A ChipBatch, which is composited first, or (chip, target) pairs.
            is_augmented: Whether to apply any augmentation that runs on the device.
        """
        if not isinstance(batch, ChipBatch):
            return super().compute_losses(batch)
        images, labels = composite_batch(batch, is_augmented)
        channels = [images, batch.ranges[:, None].expand_as(images)] if self.uses_range else [images]
        box_weights = torch.ones_like(batch.boxes[..., 0])
        box_weights[:, REAL_SLOT_COUNT:] = SYNTHETIC_BOX_WEIGHT
        targets = DenseTargets(batch.boxes, labels, batch.masks, box_weights, batch.ignored, batch.max_background_score)
        return self.network.compute_losses(torch.stack(channels, 1), targets), len(images)


def get_default_backbone(architecture: DetectorNetwork) -> str:
    """Return the timm model that an architecture uses by default.

    Args:
        architecture: Which network.
    """
    return DetectorSettings.backbone if architecture == "dense" else str(ANCHOR_NETWORK_DEFAULTS["detector.backbone"])


def load_pretrained_weights(
    architecture: DetectorNetwork, backbone: str, pretrained: bool, file: str | None
) -> dict[str, Tensor]:
    """Return the initial weights of the pretrained part of `MaskRCNN.network`.

    Args:
        architecture: Which network.
        backbone: The timm model, except for `resnet50_fpn`.
        pretrained: Whether to download the published weights if there is no `file`.
        file: A local copy of those weights.
    """
    if architecture == "resnet50_fpn":
        return load_coco_weights(file) if pretrained or file else {}
    return {f"backbone.body.{name}": value for name, value in load_backbone_weights(backbone, pretrained, file).items()}


def _stack_examples(images: list[Tensor], targets: list[Target]) -> tuple[Tensor, DenseTargets]:
    """Pad torchvision's lists to one size, a multiple of 16, and to one number of slots. The padding is ignored."""
    height, width = (-(-max(image.shape[axis] for image in images) // 16) * 16 for axis in (1, 2))
    paddings = [(0, width - image.shape[2], 0, height - image.shape[1]) for image in images]
    pairs = list(zip(images, targets, paddings, strict=True))
    # One more slot than needed, so that a batch with no objects has one.
    boxes = pad_sequence([pad(target["boxes"], (0, 0, 0, 1)) for target in targets], batch_first=True)
    labels = pad_sequence([pad(target["labels"], (0, 1)) for target in targets], batch_first=True)
    masks = pad_sequence([pad(target["masks"], (*padding, 0, 1)) for _, target, padding in pairs], batch_first=True)
    ignored = torch.stack([pad(torch.zeros_like(image[0]), padding, value=1) for image, _, padding in pairs]) > 0
    stacked = torch.stack([pad(image, padding, mode="replicate") for image, _, padding in pairs])
    return stacked, DenseTargets(
        boxes, labels, masks, torch.ones_like(boxes[..., 0]), ignored, boxes.new_ones(len(images))
    )
