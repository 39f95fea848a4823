"""Detectors trained on the same real scenes for a fixed time: box AP50 on the test split, with classes pooled."""

import time
from dataclasses import replace
from typing import Any
from urllib.error import URLError

import numpy as np
import timm
import torch
from harness import DEVICE, BenchmarkContext, Result
from torchvision.models.detection import MaskRCNN, maskrcnn_resnet50_fpn
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNPredictor

from syn2real.datasets.images import read_rgb
from syn2real.inference.tiled import group_overlapping_detections, to_instances
from syn2real.metrics.detection import MIN_EVALUATED_SCORE, DetectionCurve, matches_by_distance, matches_by_iou
from syn2real.structures.boxes import Affine
from syn2real.structures.scenes import Scene

BATCH_SIZE, LEARNING_RATE = 2, 0.005  # from torchvision's fine-tuning tutorial


def measure_syn2real(context: BenchmarkContext) -> Result:
    checkpoint, seconds = context.train_within_budget("mask_rcnn", "detector")
    metrics = checkpoint.metadata.scores["test"]["metrics"]
    return Result(seconds, f"{checkpoint.step} steps: AP50 {metrics['pooled_ap50']:.3f}, Pd at 1 {metrics['pd_1']:.2f}")


def measure_baseline(context: BenchmarkContext) -> Result:
    """Run torchvision's reference recipe, with its warm-up and two learning rate decays scheduled by elapsed time."""
    torch.manual_seed(0)
    dataset, rng = context.load_dataset(), np.random.default_rng(0)
    network, weights_name = _create_network(len(dataset.classes) + 1)
    scenes = [scene for scene in dataset.get_split("train") if scene.instances]
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(parameters, 0, 0.9, weight_decay=1e-4)
    start_time, step_count = time.perf_counter(), 0
    while (progress := (time.perf_counter() - start_time) / context.baseline_budget_s) < 1:
        decay_count = (progress > 16 / 26) + (progress > 22 / 26)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, 0.001 + 10 * progress) * 0.1**decay_count
        indices = rng.choice(len(scenes), BATCH_SIZE)
        batch = [_load_example(scenes[index], dataset.classes, rng.random() < 0.5) for index in indices]
        optimizer.zero_grad()
        losses = network(*map(list, zip(*batch, strict=True)))
        torch.stack([*losses.values()]).sum().backward()
        optimizer.step()
        step_count += 1
    seconds = time.perf_counter() - start_time

    network.eval()
    network.roi_heads.mask_head = None  # only boxes are evaluated
    network.roi_heads.score_thresh = MIN_EVALUATED_SCORE
    targets = dataset.get_split("test")
    predictions = [_predict_scene(network, scene, dataset.classes) for scene in targets]
    scene_weights = np.ones((1, len(targets)))
    ap50 = DetectionCurve.from_scenes(targets, predictions, matches_by_iou).compute_average_precision(scene_weights)[0]
    pd = DetectionCurve.from_scenes(targets, predictions, matches_by_distance).compute_pd([1], scene_weights)[0, 0]
    return Result(seconds, f"{step_count} steps from {weights_name}: AP50 {ap50:.3f}, Pd at 1 {pd:.2f}")


@torch.no_grad()
def _predict_scene(network: Any, scene: Scene, classes: list[str]) -> Scene:
    (output,) = network([_load_image(scene)])
    detections = to_instances({name: values.cpu().numpy() for name, values in output.items()}, classes)
    # torchvision returns a box per class. With classes pooled, all but the best would count as false alarms.
    return replace(scene, instances=[best for best, *_ in group_overlapping_detections(detections)])


def _create_network(class_count: int) -> tuple[Any, str]:
    """Return the network in training mode, and a description of its initial weights."""
    try:
        network, weights_name = maskrcnn_resnet50_fpn(weights="DEFAULT"), "COCO weights"
        network.roi_heads.box_predictor = FastRCNNPredictor(1024, class_count)
        network.roi_heads.mask_predictor = MaskRCNNPredictor(256, 256, class_count)
    except URLError:
        backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None, trainable_layers=3)
        imagenet_weights = timm.create_model("resnet50.tv_in1k", pretrained=True).state_dict()
        backbone.body.load_state_dict({name: imagenet_weights[name] for name in backbone.body.state_dict()})
        network = MaskRCNN(backbone, class_count)
        weights_name = "ImageNet weights, since COCO's could not be downloaded"
    return network.to(DEVICE).train(), weights_name


def _load_image(scene: Scene) -> torch.Tensor:
    return torch.tensor(read_rgb(scene.path), device=DEVICE).permute(2, 0, 1) / 255


def _load_example(scene: Scene, classes: list[str], is_flipped: bool) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    affine = Affine(scale_x=-1, shift_x=scene.size[0]) if is_flipped else Affine()
    instances = [instance.apply_affine(affine) for instance in scene.instances]
    masks = [instance.mask.to_array((0, 0, *scene.size)) for instance in instances if instance.mask]
    arrays = {
        "boxes": np.array([instance.box for instance in instances], np.float32),
        "labels": np.array([classes.index(instance.label) + 1 for instance in instances]),
        "masks": np.array(masks, np.uint8),
    }
    image, target = _load_image(scene), {name: torch.tensor(values, device=DEVICE) for name, values in arrays.items()}
    return image.flip(2) if is_flipped else image, target
