"""Tiled prediction, test-time augmentation, and the Mask R-CNN."""

import math
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from syn2real.inference.tiled import predict_image
from syn2real.models import MaskRCNN
from syn2real.models.backbone import create_body, load_backbone_weights
from syn2real.models.detection_networks import LocalContrast
from syn2real.models.roi_heads import compute_mask_loss
from syn2real.structures.boxes import get_box_area, get_box_center
from syn2real.structures.scenes import Instance
from syn2real.transforms.preprocessing import PreprocessingConfig


class BlobDetector:
    """Detects bright regions exactly, so any error is in the tiling. A region truncated by a tile scores higher."""

    chip_px, uses_range, single_pass = 80, False, False

    def __init__(self, preprocessing):
        self.preprocessing, self.tile_count = preprocessing, 0

    def predict_tile(self, tile, **_):
        self.tile_count += 1
        blobs = ndimage.find_objects(ndimage.label(is_bright)[0]) if (is_bright := tile > 127).any() else []
        return [Instance((x.start, y.start, x.stop, y.stop), "a", score=1 / (x.stop - x.start)) for y, x in blobs]


@settings(max_examples=60)
@given(st.integers(560, 720), st.integers(560, 720), st.sampled_from([0.5, 1]), st.booleans(), st.booleans())
def test_predict_image_merges_object_on_tile_seam_or_nadir(x, y, scale, has_fixed_shadow_direction, is_waterfall):
    image = np.zeros((1280, 1280), np.uint8)
    image[y : y + 16, x : x + 24] = 255
    detector = BlobDetector(PreprocessingConfig(scale, has_fixed_shadow_direction))
    (contact,) = predict_image(detector, image, is_waterfall, 0)
    assert contact.box == pytest.approx((x, y, x + 24, y + 16), abs=1.5 / scale)


def test_predict_image_detects_every_object_in_long_image():
    image = np.zeros((40_000, 64), np.uint8)
    for y in range(0, 39_990, 97):
        image[y : y + 10, 20:40] = 255
    contacts = predict_image(BlobDetector(PreprocessingConfig(1.0)), image, False, 0)
    boxes = sorted((contact.box for contact in contacts), key=lambda box: box[1])
    assert boxes == pytest.approx(np.array([(20, y, 40, y + 10) for y in range(0, 39_990, 97)]), abs=0.5)


def test_tta_halves_score_of_contact_detected_in_one_pass():
    class LargeBlobDetector(BlobDetector):
        def predict_tile(self, tile, **_):
            return [replace(blob, score=0.8) for blob in super().predict_tile(tile) if get_box_area(blob.box) > 500]

    image = np.zeros((200, 200), np.uint8)
    image[10:30, 10:30] = image[100:130, 50:80] = 255
    large, small = predict_image(LargeBlobDetector(PreprocessingConfig(1.0)), image, False, 0.4)
    assert (large.score, small.score) == (0.8, 0.4)
    assert small.box == pytest.approx((10, 10, 30, 30), abs=0.5)


def test_single_pass_halves_tile_count_and_preserves_scores():
    image = np.zeros((200, 200), np.uint8)
    image[10:30, 10:50] = image[100:130, 50:70] = image[150:170, 100:110] = 255
    without_tta, with_tta = BlobDetector(PreprocessingConfig(1.0)), BlobDetector(PreprocessingConfig(1.0))
    without_tta.single_pass = True
    assert [contact.score for contact in predict_image(without_tta, image, False, 0.03)] == [1 / 10, 1 / 20]
    predict_image(with_tta, image, False, 0.03)
    assert (without_tta.tile_count, with_tta.tile_count) == (1, 2)


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.floats(0.5, 0.95), st.booleans())
def test_tta_tile_skipping_changes_no_contact(seed, min_score, is_waterfall):
    class VariableScoreDetector(BlobDetector):
        """The score depends on a blob's brightness and area, and so differs between the TTA passes."""

        def predict_tile(self, tile, **_):
            def compute_score(box):
                x, y = map(int, get_box_center(box))
                return (tile[y, x] * 0.37 + get_box_area(box) * 0.13) % 1

            return [replace(blob, score=compute_score(blob.box)) for blob in super().predict_tile(tile)]

    rng, image = np.random.default_rng(seed), np.zeros((3000, 1300), np.uint8)
    for x, y in rng.integers(0, (1270, 2970), (4, 2)):
        image[y : y + 16, x : x + 24] = rng.integers(200, 256)
    exhaustive, skipping = (VariableScoreDetector(PreprocessingConfig(1.0, True)) for _ in range(2))
    expected = [contact for contact in predict_image(exhaustive, image, is_waterfall, 0) if contact.score >= min_score]
    assert predict_image(skipping, image, is_waterfall, min_score) == expected
    assert skipping.tile_count < exhaustive.tile_count or min_score == 0.5


def test_mask_loss_is_cross_entropy_plus_focal_loss():
    # At p = 0.5, the focal loss is alpha * 0.5 ** 2 * ln 2, with alpha 0.25 for the object and 0.75 for the background.
    assert compute_mask_loss(torch.zeros(1), torch.ones(1)) == pytest.approx(math.log(2) * (1 + 0.25 / 4))
    assert compute_mask_loss(torch.zeros(1), torch.zeros(1)) == pytest.approx(math.log(2) * (1 + 0.75 / 4))


def test_local_contrast_is_nearly_invariant_to_gain():
    image = torch.rand(1, 50, 70, generator=torch.Generator().manual_seed(0))
    bright, dim = (LocalContrast().normalize(image * gain) for gain in (1, 0.3))
    assert (bright - dim).abs().mean() < 0.07 * bright.abs().mean()


def test_load_backbone_weights_reads_local_file():
    network = timm.create_model("resnet18")
    torch.save(network.state_dict(), "weights.pth")
    weights = load_backbone_weights("resnet18", True, "weights.pth")
    assert torch.equal(weights["layer3.1.conv2.weight"], network.layer3[1].conv2.weight)
    create_body("resnet18").load_state_dict(weights)


def test_mask_rcnn_learns_boxes_classes_and_masks():
    def create_example(rng):
        chip, mask = np.full((48, 48), 100, np.uint8), np.zeros((1, 48, 48), np.uint8)
        (x, y), label = rng.integers(2, 28, 2), rng.integers(2)
        mask[0, y : y + 16, x : x + 16] = np.tri(16)
        chip[mask[0] == 1] = (0, 250)[label]
        boxes = torch.tensor([[x, y, x + 16, y + 16]], dtype=torch.float32)
        return chip, {"boxes": boxes, "labels": torch.tensor([label + 1]), "masks": torch.from_numpy(mask)}

    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    detector = MaskRCNN(["dark", "bright"], anchors={"sizes": [16], "ratios": [1]}, chip_px=48, backbone="resnet10t")
    optimizer = torch.optim.Adam(detector.parameters(), 1e-3)
    for _ in range(120):
        chips, targets = zip(*[create_example(rng) for _ in range(4)], strict=True)
        optimizer.zero_grad()
        sum(detector([torch.tensor(chip)[None] / 255 for chip in chips], list(targets)).values()).backward()
        optimizer.step()
    for chip, target in [create_example(rng) for _ in range(4)]:
        (detection,) = detector.eval().predict_tile(chip, 0.5, with_masks=True)
        predicted_mask, target_mask = detection.mask.to_array((0, 0, 48, 48)), target["masks"][0].numpy() == 1
        assert detection.label == detector.classes[target["labels"] - 1]
        # A mask that fills the box has an IoU of 0.53.
        assert (predicted_mask & target_mask).sum() / (predicted_mask | target_mask).sum() > 0.65
