"""Mask R-CNN's second stage, with the paper's mask loss and class-agnostic non-maximum suppression."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torchvision.models.detection.roi_heads import RoIHeads, fastrcnn_loss, project_masks_on_boxes
from torchvision.ops import clip_boxes_to_image, nms, roi_align, sigmoid_focal_loss

FEATURE_STRIDE = 4

Branch = tuple[nn.Module, nn.Module, nn.Module]  # pooling, head, predictor
ImageSize = tuple[int, int]  # height, width


class SonarRoIHeads(RoIHeads):
    """The box and mask branches. `forward` computes their losses, and `detect_objects` their predictions.

    Args:
        box_branch: The pooling, head and predictor for classes and boxes.
        mask_branch: The pooling, head and predictor for masks.
        proposals_per_image: Number of proposals sampled for the box losses.
        nms_iou: Detections that overlap by more than this are merged, whatever their classes.
        masks_per_image: Maximum number of positive proposals in the mask loss, or None for all.
    """

    def __init__(
        self,
        box_branch: Branch,
        mask_branch: Branch,
        proposals_per_image: int,
        nms_iou: float,
        masks_per_image: int | None,
    ) -> None:
        super().__init__(
            *box_branch,
            fg_iou_thresh=0.5,
            bg_iou_thresh=0.5,
            batch_size_per_image=proposals_per_image,
            positive_fraction=0.25,
            bbox_reg_weights=None,
            score_thresh=None,  # `detect_objects` takes it as an argument
            nms_thresh=nms_iou,
            detections_per_img=100,
            mask_roi_pool=mask_branch[0],
            mask_head=mask_branch[1],
            mask_predictor=mask_branch[2],
        )
        self.masks_per_image = masks_per_image

    def forward(
        self, features: dict[str, Tensor], proposals: list[Tensor], image_sizes: list[ImageSize], targets: Any
    ) -> dict[str, Tensor]:
        """Return the `class`, `box` and `mask` losses.

        Args:
            features: Feature maps of the batch, by level.
            proposals: Boxes for each image.
            image_sizes: Height and width of each image.
            targets: The `boxes`, `labels` and `masks` of each image.
        """
        proposals, target_indices, labels, offsets = self.select_training_samples(proposals, targets)
        class_loss, box_loss = fastrcnn_loss(*self._predict_boxes(features, proposals, image_sizes), labels, offsets)
        positives = [torch.where(image_labels > 0)[0] for image_labels in labels]
        positives = [indices[torch.randperm(len(indices))[: self.masks_per_image]] for indices in positives]
        boxes, target_indices, labels = (
            [values[indices] for values, indices in zip(per_image, positives, strict=True)]
            for per_image in (proposals, target_indices, labels)
        )
        logits = self._predict_mask_logits(features, boxes, labels, image_sizes)
        target_masks = [
            project_masks_on_boxes(target["masks"], image_boxes, indices, logits.shape[-1])
            for target, image_boxes, indices in zip(targets, boxes, target_indices, strict=True)
        ]
        return {"class": class_loss, "box": box_loss, "mask": compute_mask_loss(logits, torch.cat(target_masks))}

    def detect_objects(
        self,
        features: dict[str, Tensor],
        proposals: Tensor,
        image_size: ImageSize,
        min_score: float | Tensor,
        with_masks: bool,
    ) -> dict[str, Tensor]:
        """Return the `boxes`, `labels`, `scores` and optionally `masks` of one image, best score first.

        Args:
            features: Feature maps of that image alone, by level.
            proposals: Its proposed boxes.
            image_size: Its height and width.
            min_score: The lowest score returned.
            with_masks: Whether to compute masks. Each is stretched over its box, not over the image.
        """
        logits, offsets = self._predict_boxes(features, [proposals], [image_size])
        # The score is the probability of any class, so that uncertainty between classes does not lower it.
        scores = 1 - logits.softmax(1)[:, 0]
        class_probabilities = logits[:, 1:].softmax(1)
        boxes = (self.box_coder.decode(offsets, [proposals])[:, 1:] * class_probabilities[..., None]).sum(1)
        boxes, labels = clip_boxes_to_image(boxes, image_size), class_probabilities.argmax(1) + 1
        (kept,) = torch.where((scores >= min_score) & (boxes[:, 2:] - boxes[:, :2] >= 1).all(1))
        kept = kept[nms(boxes[kept], scores[kept], self.nms_thresh)[: self.detections_per_img]]
        detections = {"boxes": boxes[kept], "labels": labels[kept], "scores": scores[kept]}
        if with_masks:
            detections["masks"] = self._predict_mask_logits(
                features, [boxes[kept]], [labels[kept]], [image_size]
            ).sigmoid()
        return detections

    def _predict_boxes(
        self, features: dict[str, Tensor], proposals: list[Tensor], image_sizes: list[ImageSize]
    ) -> tuple[Tensor, Tensor]:
        return self.box_predictor(self.box_head(self.box_roi_pool(features, proposals, image_sizes)))

    def _predict_mask_logits(
        self, features: dict[str, Tensor], boxes: list[Tensor], labels: list[Tensor], image_sizes: list[ImageSize]
    ) -> Tensor:
        logits = self.mask_predictor(self.mask_head(self.mask_roi_pool(features, boxes, image_sizes)))
        return logits[torch.arange(logits.shape[0]), torch.cat(labels)]


class RoIAlign(nn.Module):
    """RoIAlign on one feature map, with one sample per bin.

    In training it is two matrix products, which give torchvision's result and have a faster gradient on a CPU.

    Args:
        bin_count: Side of the output.
    """

    def __init__(self, bin_count: int) -> None:
        super().__init__()
        self.bin_count = bin_count

    def forward(self, features: dict[str, Tensor], boxes: list[Tensor], _image_sizes: Any) -> Tensor:
        """Return the pooled features of all boxes, of shape (K, C, bin_count, bin_count).

        Args:
            features: One feature map, at stride 4.
            boxes: Boxes for each image, in the image's pixels.
            _image_sizes: Unused; torchvision's pooling needs it to choose between levels.
        """
        (maps,) = features.values()
        if not self.training:
            return roi_align(maps, boxes, self.bin_count, 1 / FEATURE_STRIDE, 1)
        corners = nn.utils.rnn.pad_sequence(boxes, batch_first=True) / FEATURE_STRIDE
        pooled = pool_boxes(maps, corners, self.bin_count)
        box_counts = torch.tensor([len(image_boxes) for image_boxes in boxes], device=maps.device)
        return pooled[torch.arange(pooled.shape[1], device=maps.device) < box_counts[:, None]]


def pool_boxes(maps: Tensor, boxes: Tensor, bin_count: int) -> Tensor:
    """Return RoIAlign with one sample per bin, as two matrix products, of shape (B, P, C, bin_count, bin_count).

    Args:
        maps: (B, C, H, W).
        boxes: P boxes for each map, in its cells, (B, P, 4).
        bin_count: Side of the output.
    """
    rows = _compute_bin_weights(boxes[..., 1], boxes[..., 3], maps.shape[2], bin_count)
    columns = _compute_bin_weights(boxes[..., 0], boxes[..., 2], maps.shape[3], bin_count)
    return torch.einsum("nrjx,nrixc->nrijc", columns, torch.einsum("nriy,ncyx->nrixc", rows, maps)).permute(
        0, 1, 4, 2, 3
    )


def _compute_bin_weights(start: Tensor, end: Tensor, length: int, bin_count: int) -> Tensor:
    """Return the linear interpolation weight of each row or column in each bin."""
    bin_centers = (torch.arange(bin_count, device=start.device) + 0.5) / bin_count
    positions = (start[..., None] + bin_centers * (end - start).clamp(min=1)[..., None])[..., None]
    distances = (positions.clamp(0, length - 1) - torch.arange(length, device=start.device)).abs()
    return (1 - distances).clamp(min=0) * (positions <= length) * (positions >= -1)


def compute_mask_loss(logits: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    """Return binary cross-entropy plus focal loss (alpha 0.25, gamma 2).

    Args:
        logits: Predicted masks.
        targets: True masks from 0 to 1, of the same shape. If they are empty, the loss is 0.
        reduction: `mean` over pixels, or `none`.
    """
    if not targets.numel():
        return logits.sum()
    return binary_cross_entropy_with_logits(logits, targets, reduction=reduction) + sigmoid_focal_loss(
        logits, targets, reduction=reduction
    )
