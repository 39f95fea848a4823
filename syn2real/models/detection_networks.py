"""The two Mask R-CNN networks: one sized for small sonar objects, and the paper's ResNet-50 FPN."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.rpn import RegionProposalNetwork, RPNHead
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from syn2real.errors import InputError, format_error
from syn2real.inference.tiled import MERGE_IOU
from syn2real.models.backbone import CHANNELS, Backbone
from syn2real.models.roi_heads import RoIAlign, SonarRoIHeads
from syn2real.structures.boxes import get_box_size
from syn2real.structures.scenes import Instance
from syn2real.synthesis.compositing import blur_box

CONTRAST_WINDOW_PX = 41
COCO_WEIGHTS = detection.MaskRCNN_ResNet50_FPN_Weights.COCO_V1
COCO_UPSCALING = 4  # brings objects of about 20 px into the range of COCO's anchors, which start at 32 px


class MaskRCNNNetwork(nn.Module):
    """torchvision's GeneralizedRCNN, with the inference options as arguments. The attribute names are the same.

    Args:
        transform: Normalises and batches the images.
        backbone: Returns a dictionary of feature maps, or a single one.
        rpn: The first stage.
        roi_heads: The second stage.
    """

    def __init__(
        self, transform: GeneralizedRCNNTransform, backbone: nn.Module, rpn: nn.Module, roi_heads: SonarRoIHeads
    ) -> None:
        super().__init__()
        self.transform, self.backbone, self.rpn, self.roi_heads = transform, backbone, rpn, roi_heads

    def forward(self, images: list[Tensor], targets: Any, min_score: float | Tensor, with_masks: bool) -> Any:
        """Return the losses if there are targets, and otherwise the detections in each image.

        Args:
            images: (C, H, W) tensors from 0 to 1.
            targets: The `boxes`, `labels` and `masks` of each image, or None.
            min_score: The lowest score returned.
            with_masks: Whether to compute masks.
        """
        batch, targets = self.transform(images, targets)
        features = self.backbone(batch.tensors)
        features = {"0": features} if isinstance(features, Tensor) else features
        proposals, rpn_losses = self.rpn(batch, features, targets)
        if targets is not None:
            return self.roi_heads(features, proposals, batch.image_sizes, targets) | rpn_losses
        detections = [
            self.roi_heads.detect_objects(
                {name: maps[index : index + 1] for name, maps in features.items()},
                proposals[index],
                size,
                min_score,
                with_masks,
            )
            for index, size in enumerate(batch.image_sizes)
        ]
        return self.transform.postprocess(detections, batch.image_sizes, batch.image_sizes)


class LocalContrast(GeneralizedRCNNTransform):
    """Normalises each pixel by the mean of the surrounding seabed, which cancels gain. It does not resize."""

    def __init__(self) -> None:
        super().__init__(1, 1, [0], [1], size_divisible=16)

    def normalize(self, image: Tensor) -> Tensor:
        return normalize_local_contrast(image[None])[0]

    def resize(self, image: Tensor, target: Any = None) -> Any:
        return image, target

    def postprocess(self, result: Any, *_: Any) -> Any:
        return result


class FixedScaleTransform(GeneralizedRCNNTransform):
    """Upscales by a fixed factor. torchvision's transform would resize both a chip and a tile to 800 px."""

    def __init__(self) -> None:
        # ImageNet's statistics, which also broadcast grayscale to three channels.
        super().__init__(1, 1, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])

    def resize(self, image: Tensor, target: Any = None) -> Any:
        if target is not None:
            target["boxes"] = target["boxes"] * COCO_UPSCALING
            target["masks"] = target["masks"].repeat_interleave(COCO_UPSCALING, 1).repeat_interleave(COCO_UPSCALING, 2)
        return interpolate(image[None], scale_factor=COCO_UPSCALING, mode="bilinear")[0], target

    def postprocess(self, result: Any, *_: Any) -> Any:
        return [detections | {"boxes": detections["boxes"] / COCO_UPSCALING} for detections in result]


def normalize_local_contrast(images: Tensor) -> Tensor:
    """Return each pixel's amplitude relative to the mean of the surrounding seabed. A range channel is unchanged.

    Args:
        images: (B, C, H, W), from 0 to 1.
    """
    amplitude = images[:, :1].sqrt()
    local_mean = blur_box(amplitude, CONTRAST_WINDOW_PX)
    return torch.cat([4 * (amplitude - local_mean) / (local_mean + 0.05), images[:, 1:]], 1)


def fit_anchors(instances: list[Instance]) -> dict[str, list[float]]:
    """Return three anchor `sizes`, of which the middle one is the median object size, and two `ratios`.

    Args:
        instances: The training objects at working scale.
    """
    width, height = np.array([get_box_size(instance.box) for instance in instances]).T
    # The smallest size is reduced, since augmentation and new surveys both produce smaller objects.
    sizes = np.percentile(np.sqrt(width * height), [10, 50, 90]) * [0.8, 1, 1.1]
    return {"sizes": sizes.round(1).tolist(), "ratios": np.percentile(height / width, [20, 80]).round(3).tolist()}


def build_small_network(
    backbone: str, class_count: int, anchors: Mapping[str, Sequence[float]], uses_range: bool
) -> MaskRCNNNetwork:
    """Return a Mask R-CNN with one feature map at stride 4 and narrow heads.

    Args:
        backbone: A timm model.
        class_count: Number of classes, excluding the background.
        anchors: Anchor `sizes` and `ratios`.
        uses_range: Whether images have a second channel, of range from the nadir.
    """
    feature_extractor = Backbone(backbone, uses_range)
    roi_heads = SonarRoIHeads(
        (RoIAlign(6), TwoMLPHead(CHANNELS * 6 * 6, 256), FastRCNNPredictor(256, class_count + 1)),
        (RoIAlign(14), MaskRCNNHeads(CHANNELS, [32, 32, 32], 1), MaskRCNNPredictor(32, 32, class_count + 1)),
        proposals_per_image=32,
        nms_iou=MERGE_IOU,
        masks_per_image=4,  # further proposals of the same object are expensive and redundant
    )
    anchor_generator = AnchorGenerator((tuple(anchors["sizes"]),), (tuple(anchors["ratios"]),))
    rpn = RegionProposalNetwork(
        anchor_generator,
        RPNHead(CHANNELS, anchor_generator.num_anchors_per_location()[0]),
        fg_iou_thresh=0.6,
        bg_iou_thresh=0.3,
        batch_size_per_image=128,
        positive_fraction=0.5,
        pre_nms_top_n={"training": 150, "testing": 1500},
        post_nms_top_n={"training": 32, "testing": 300},
        nms_thresh=0.7,
    )
    return MaskRCNNNetwork(LocalContrast(), feature_extractor, rpn, roi_heads)


def build_resnet50_fpn(class_count: int) -> MaskRCNNNetwork:
    """Return torchvision's Mask R-CNN on a ResNet-50 FPN, with random weights and the paper's mask loss.

    Args:
        class_count: Number of classes, excluding the background.
    """
    # Without weights, `maskrcnn_resnet50_fpn` builds ordinary batch norm, but the COCO weights need it frozen.
    default = detection.MaskRCNN(resnet_fpn_backbone(backbone_name="resnet50", weights=None), class_count + 1)
    for layer in default.modules():
        if hasattr(layer, "running_var"):
            layer.eps = 0.0  # as the COCO weights were trained
    heads = default.roi_heads
    roi_heads = SonarRoIHeads(
        (heads.box_roi_pool, heads.box_head, heads.box_predictor),
        (heads.mask_roi_pool, heads.mask_head, heads.mask_predictor),
        proposals_per_image=heads.fg_bg_sampler.batch_size_per_image,
        nms_iou=heads.nms_thresh,
        masks_per_image=None,
    )
    return MaskRCNNNetwork(FixedScaleTransform(), default.backbone, default.rpn, roi_heads)


def load_coco_weights(file: str | None) -> dict[str, Tensor]:
    """Return torchvision's COCO weights, without the output layers, whose shapes depend on the classes.

    Args:
        file: A local copy. By default they are downloaded.
    """
    network = build_resnet50_fpn(len(COCO_WEIGHTS.meta["categories"]) - 1)
    try:
        # Loading them into a network updates the file's older layer names.
        network.load_state_dict(
            torch.load(file, "cpu", weights_only=True) if file else COCO_WEIGHTS.get_state_dict(check_hash=True)
        )
    except Exception as error:  # the downloader's and the readers' errors have no common base class
        if file:
            raise InputError(f"{file}: cannot load it as maskrcnn_resnet50_fpn_coco: {format_error(error)}") from None
        raise InputError(
            f"{COCO_WEIGHTS.url}: cannot download it ({format_error(error)}); give --detector.backbone_file"
        ) from None
    output_layers = ("roi_heads.box_predictor", "roi_heads.mask_predictor.mask_fcn_logits")
    return {name: value for name, value in network.state_dict().items() if not name.startswith(output_layers)}
