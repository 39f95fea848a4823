"""Mask R-CNN with a dense centre-heatmap first stage, after CenterNet2 (Zhou, Koltun and Krähenbühl, 2021).

Every tensor in training has a fixed shape: objects and proposals occupy slots, and unused slots have zero weight.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, max_pool2d, pad
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads
from torchvision.ops import clip_boxes_to_image, nms, roi_align

from syn2real.models.backbone import CHANNELS, Backbone
from syn2real.models.detection_networks import normalize_local_contrast
from syn2real.models.roi_heads import FEATURE_STRIDE, compute_mask_loss, pool_boxes

TRAINING_PEAK_COUNT, PROPOSAL_COUNT = 4, 64  # per chip, and per tile
JITTERED_TARGET_COUNT = 3  # per chip
MASKS_PER_CHIP, MASK_LOSS_WEIGHT = 0.75, 2.0
BOX_BINS, MASK_BINS, BOX_CONTEXT = 6, 14, 1.5
POSITIVE_IOU, NEGATIVE_IOU, NMS_IOU = 0.3, 0.1, 0.1
SYNTHETIC_BOX_WEIGHT = 0.5  # when there are real objects, their boxes define the convention
SECOND_STAGE_WEIGHT = 0.25  # in the geometric mean of the two scores; the heatmap ranks the best contacts better


class DenseTargets(NamedTuple):
    """The targets of B chips, with M slots each.

    Attributes:
        boxes: (B, M, 4).
        labels: 0 for an empty slot, -1 for an object of unknown class, else its class from 1, (B, M).
        masks: (B, M, S, S).
        box_weights: The weight of each slot in the box losses, (B, M).
        ignored: True where there is no loss for background, (B, S, S).
        max_background_scores: A location that scores above this has no loss for background, (B,).
    """

    boxes: Tensor
    labels: Tensor
    masks: Tensor
    box_weights: Tensor
    ignored: Tensor
    max_background_scores: Tensor


class MaskHead(nn.Module):
    """A class-agnostic mask head. It also reads the box's pixels, since features at stride 4 blur thin outlines."""

    def __init__(self) -> None:
        super().__init__()
        self.coarse = nn.Sequential(MaskRCNNHeads(CHANNELS, [32, 32, 32], 1), nn.ConvTranspose2d(32, 15, 2, 2))
        self.fine = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 1, 3, padding=1))

    def forward(self, features: Tensor, pixels: Tensor) -> Tensor:
        """Return logits of shape (N, 28, 28).

        Args:
            features: Pooled features, (N, C, 14, 14).
            pixels: Pooled, normalised pixels, (N, 1, 28, 28).
        """
        return self.fine(torch.cat([self.coarse(features), pixels], 1))[:, 0].float()


class DenseMaskRCNN(nn.Module):
    """A heatmap of object centres proposes boxes, which the second stage rescores, refines, classifies and segments.

    Args:
        backbone: A timm model.
        class_count: Number of classes, excluding the background.
        object_px: The typical side of an object, which sizes are predicted relative to.
        uses_range: Whether images have a second channel, of range from the nadir.
    """

    def __init__(self, backbone: str, class_count: int, object_px: float, uses_range: bool) -> None:
        super().__init__()
        self.object_px, self.backbone = object_px, Backbone(backbone, uses_range)
        self.heatmap = nn.Sequential(nn.Conv2d(CHANNELS, CHANNELS, 1), nn.ReLU(), nn.Conv2d(CHANNELS, 5, 1))
        self.box_head = TwoMLPHead(CHANNELS * BOX_BINS**2, 256)
        self.refiner, self.box_predictor = nn.Linear(256, 5), nn.Linear(256, class_count)
        self.mask_head = MaskHead()
        layer: Any
        for layer, prior_logit in ((self.heatmap[-1], -5), (self.refiner, -1)):
            nn.init.normal_(layer.weight, std=0.01)
            layer.bias.data = torch.tensor([prior_logit, 0.0, 0, 0, 0])

    def compute_losses(self, images: Tensor, targets: DenseTargets) -> dict[str, Tensor]:
        """Return the losses of both stages.

        Args:
            images: (B, C, S, S), from 0 to 1, with S a multiple of 16.
            targets: Their objects.
        """
        pixels, features, logits, boxes = self._run_first_stage(images)
        is_ignored = max_pool2d(targets.ignored[:, None].float(), FEATURE_STRIDE)[:, 0] > 0
        # Real objects in a site have no labels. What the detector takes for one is not trained as background.
        is_candidate = logits.detach().sigmoid() > targets.max_background_scores[:, None, None]
        is_ignored |= max_pool2d(is_candidate[:, None].float(), 5, 1, 2)[:, 0] > 0
        losses = _compute_heatmap_losses(logits, boxes, targets, is_ignored)
        peak_scores, cells = _find_peaks(logits.detach().masked_fill(is_ignored, -torch.inf), TRAINING_PEAK_COUNT)
        proposals = _gather(boxes.detach().flatten(1, 2), cells)
        return (
            losses
            | self._compute_box_losses(features, proposals, peak_scores > 0, targets)
            | {"mask": MASK_LOSS_WEIGHT * self._compute_mask_loss(pixels, features, targets)}
        )

    def detect_objects(self, image: Tensor, min_score: float | Tensor, with_masks: bool) -> dict[str, Tensor]:
        """Return the `boxes`, `labels`, `scores` and optionally `masks` of one image, best score first.

        Args:
            image: (C, H, W), from 0 to 1, of any size.
            min_score: The lowest score returned.
            with_masks: Whether to compute masks. Each is stretched over its box.
        """
        pixels, features, logits, boxes = self._run_first_stage(image[None])
        peak_scores, cells = _find_peaks(logits, PROPOSAL_COUNT)
        proposals = _gather(boxes.flatten(1, 2), cells)[0]
        pooled = roi_align(features, [_to_cells(_scale_boxes(proposals, BOX_CONTEXT))], BOX_BINS, 1, 1)
        object_logits, boxes, class_logits = self._run_box_head(pooled, proposals)
        scores = peak_scores[0] ** (1 - SECOND_STAGE_WEIGHT) * object_logits.sigmoid() ** SECOND_STAGE_WEIGHT
        boxes = clip_boxes_to_image(boxes, image.shape[-2:])
        (kept,) = torch.where((scores >= min_score) & (scores > 0) & (boxes[:, 2:] - boxes[:, :2] >= 1).all(1))
        kept = kept[nms(boxes[kept], scores[kept], NMS_IOU)]
        detections = {"boxes": boxes[kept], "labels": class_logits[kept].argmax(1) + 1, "scores": scores[kept]}
        if with_masks:
            detections["masks"] = self.mask_head(
                roi_align(features, [_to_cells(boxes[kept])], MASK_BINS, 1, 1),
                roi_align(pixels, [_to_cells(boxes[kept], 1)], 2 * MASK_BINS, 1, 1),
            ).sigmoid()
        return detections

    def _run_first_stage(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return normalised pixels (B, 1, H, W), features (B, C, h, w), centre logits (B, h, w), boxes (B, h, w, 4)."""
        height, width = images.shape[-2:]
        padded = pad(
            normalize_local_contrast(images), (0, (width + 15) // 16 * 16 - width, 0, (height + 15) // 16 * 16 - height)
        )
        features = self.backbone(padded).float().relu()
        outputs = self.heatmap(features).float().permute(0, 2, 3, 1)
        centers = _get_cell_centers(outputs) + outputs[..., 1:3] * (self.object_px / 2)
        half_sizes = outputs[..., 3:].clamp(-3, 3).exp() * (self.object_px / 2)
        return padded[:, :1], features, outputs[..., 0], torch.cat([centers - half_sizes, centers + half_sizes], -1)

    def _run_box_head(self, pooled: Tensor, proposals: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hidden = self.box_head(pooled)
        outputs, (centers, sizes) = self.refiner(hidden).float(), _to_center_and_size(proposals)
        centers, half_sizes = (
            centers + 0.2 * outputs[:, 1:3] * sizes,
            (0.4 * outputs[:, 3:]).clamp(-2, 2).exp() * sizes / 2,
        )
        return (
            outputs[:, 0],
            torch.cat([centers - half_sizes, centers + half_sizes], -1),
            self.box_predictor(hidden).float(),
        )

    def _compute_box_losses(
        self, features: Tensor, peaks: Tensor, has_peak: Tensor, targets: DenseTargets
    ) -> dict[str, Tensor]:
        is_object = targets.labels != 0
        has_target, slots = (is_object * (1 + torch.rand_like(targets.box_weights))).topk(
            min(JITTERED_TARGET_COUNT, is_object.shape[1])
        )
        proposals = torch.cat([peaks, _jitter_boxes(_gather(targets.boxes, slots), 0.15)], 1)
        is_used = torch.cat([has_peak, has_target > 0], 1).flatten().float()
        ious, matches = (_compute_pairwise_iou(proposals, targets.boxes) * is_object[:, None]).max(2)
        is_positive, is_negative = (ious.flatten() >= POSITIVE_IOU) * is_used, (ious.flatten() < NEGATIVE_IOU) * is_used
        pooled = pool_boxes(features, _to_cells(_scale_boxes(proposals, BOX_CONTEXT)), BOX_BINS).flatten(0, 1)
        object_logits, boxes, class_logits = self._run_box_head(pooled, proposals.flatten(0, 1))

        object_losses = binary_cross_entropy_with_logits(object_logits, is_positive, reduction="none")
        box_weights = is_positive * targets.box_weights.gather(1, matches).flatten()
        box_errors = _compute_box_errors(boxes, _gather(targets.boxes, matches).flatten(0, 1))
        labels = targets.labels.gather(1, matches).flatten()
        class_losses = cross_entropy(class_logits, (labels - 1).clamp(min=0), reduction="none")
        return {
            "object": _average(object_losses, is_positive + is_negative),
            "box": _average(box_errors, box_weights),
            "class": 0.3 * _average(class_losses, is_positive * (labels > 0)),
        }

    def _compute_mask_loss(self, pixels: Tensor, features: Tensor, targets: DenseTargets) -> Tensor:
        priorities = (targets.labels != 0) * (targets.box_weights + torch.rand_like(targets.box_weights))
        priorities, indices = priorities.flatten().topk(max(1, round(MASKS_PER_CHIP * len(features))))
        boxes = _jitter_boxes(targets.boxes.flatten(0, 1)[indices, None], 0.07)
        chips = indices // targets.labels.shape[1]
        layers = torch.cat([pixels[chips], targets.masks.flatten(0, 1)[indices, None].float()], 1)
        pooled = pool_boxes(layers, _to_cells(boxes, 1), 2 * MASK_BINS)[:, 0]
        logits = self.mask_head(pool_boxes(features[chips], _to_cells(boxes), MASK_BINS)[:, 0], pooled[:, :1])
        return _average(compute_mask_loss(logits, pooled[:, 1].float(), "none").mean((1, 2)), (priorities > 0).float())


def _compute_heatmap_losses(
    logits: Tensor, boxes: Tensor, targets: DenseTargets, is_ignored: Tensor
) -> dict[str, Tensor]:
    """Quality focal loss (Li et al., 2020) against a Gaussian at each centre, and a box loss weighted by it."""
    centers, sizes = _to_center_and_size(targets.boxes[:, :, None, None])
    sigmas = (0.17 * sizes).clamp(2.75, 10)
    # The clamp avoids denormal floats, which slow a CPU.
    distances = ((_get_cell_centers(boxes) - centers) / sigmas).square().sum(-1).clamp(max=40)
    gaussians = torch.exp(-distances / 2) * (targets.labels != 0)[..., None, None]
    peaks, slots = gaussians.max(1)
    is_near, soft_labels, slots = peaks > 0.05, (1.25 * peaks).clamp(max=1), slots.flatten(1)
    # Each object has the same total weight, whatever its size.
    object_weights = (5 / gaussians.sum((2, 3)).clamp(min=3)).gather(1, slots).view_as(peaks)
    weights = torch.where(is_near, object_weights, (~is_ignored).float())
    focal = (
        binary_cross_entropy_with_logits(logits, soft_labels, reduction="none")
        * (logits.sigmoid() - soft_labels).square()
    )
    box_weights = is_near * peaks * object_weights * targets.box_weights.gather(1, slots).view_as(peaks)
    box_errors = _compute_box_errors(boxes, _gather(targets.boxes, slots).view_as(boxes))
    object_count = (targets.labels != 0).sum().clamp(min=4)
    return {
        "heatmap": (focal * weights).sum() / object_count,
        "proposal": (box_errors * box_weights).sum() / object_count,
    }


def _find_peaks(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the scores and flat indices of each image's highest local maxima. Missing ones score 0."""
    scores = (logits.sigmoid() * (logits == max_pool2d(logits[:, None], 3, 1, 1)[:, 0])).flatten(1)
    top_scores, cells = pad(scores, (0, count)).topk(count)  # padded, since a tile may have fewer cells than `count`
    return top_scores, cells * (top_scores > 0)


def _get_cell_centers(maps: Tensor) -> Tensor:
    """Return x and y in pixels, of shape (h, w, 2), for maps of shape (B, h, w, C)."""
    rows, columns = (torch.arange(maps.shape[axis], device=maps.device) for axis in (1, 2))
    return (torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1], -1) + 0.5) * FEATURE_STRIDE


def _to_cells(boxes: Tensor, stride: int = FEATURE_STRIDE) -> Tensor:
    """Box coordinates are pixels' corners, whereas pooling has whole numbers at cells' centres."""
    return boxes / stride - 0.5


def _gather(boxes: Tensor, indices: Tensor) -> Tensor:
    return boxes.gather(1, indices[..., None].expand(-1, -1, 4))


def _to_center_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, (boxes[..., 2:] - boxes[..., :2]).clamp(min=1)


def _scale_boxes(boxes: Tensor, factor: float) -> Tensor:
    centers, sizes = _to_center_and_size(boxes)
    return torch.cat([centers - factor * sizes / 2, centers + factor * sizes / 2], -1)


def _jitter_boxes(boxes: Tensor, fraction: float) -> Tensor:
    sizes = _to_center_and_size(boxes)[1]
    return boxes + fraction * torch.randn_like(boxes).clamp(-2, 2) * torch.cat([sizes, sizes], -1)


def _compute_pairwise_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return (B, P, M) for boxes of shapes (B, P, 4) and (B, M, 4)."""
    first, second = first[:, :, None], second[:, None]
    overlap = (torch.minimum(first[..., 2:], second[..., 2:]) - torch.maximum(first[..., :2], second[..., :2])).clamp(
        min=0
    )
    areas = [
        sizes[..., 0] * sizes[..., 1]
        for sizes in (overlap, _to_center_and_size(first)[1], _to_center_and_size(second)[1])
    ]
    return areas[0] / (areas[1] + areas[2] - areas[0])


def _compute_box_errors(boxes: Tensor, targets: Tensor) -> Tensor:
    (centers, sizes), (target_centers, target_sizes) = _to_center_and_size(boxes), _to_center_and_size(targets)
    return (
        (centers - target_centers).abs() / target_sizes.clamp(min=2) + 0.7 * (sizes / target_sizes).log().abs()
    ).sum(-1)


def _average(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1)
