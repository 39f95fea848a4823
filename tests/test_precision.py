"""Optimized implementations and mixed precision, compared with reference implementations."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import avg_pool2d
from torchvision.ops import roi_align

import syn2real
from syn2real.datasets.images import read_grayscale
from syn2real.models.detection_networks import LocalContrast
from syn2real.models.roi_heads import RoIAlign
from syn2real.structures.boxes import compute_iou
from syn2real.training import precision

corners = st.tuples(st.floats(0, 48), st.floats(0, 32), st.floats(0, 48), st.floats(0, 32))


@given(st.lists(st.lists(corners, max_size=3), min_size=2, max_size=2), st.sampled_from([6, 14]))
def test_roi_align_by_matrix_products_matches_torchvision(corners_by_image, bin_count):
    feature_maps = torch.randn(2, 3, 8, 12, generator=torch.Generator().manual_seed(0))
    boxes = [torch.tensor(values).reshape(-1, 2, 2).sort(1).values.flatten(1) for values in corners_by_image]
    expected = roi_align(feature_maps, boxes, bin_count, 0.25, 1)
    torch.testing.assert_close(RoIAlign(bin_count)({"0": feature_maps}, boxes, None), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(1, 1), (7, 300), (800, 41)])
def test_local_contrast_matches_average_pooling(shape):
    image = torch.rand(1, *shape, generator=torch.Generator().manual_seed(0))
    local_mean = avg_pool2d(image.sqrt(), 41, 1, 20, count_include_pad=False)
    expected = 4 * (image.sqrt() - local_mean) / (local_mean + 0.05)
    torch.testing.assert_close(LocalContrast().normalize(image), expected, atol=1e-3, rtol=0)


def test_mixed_precision_preserves_scores_and_boxes_at_large_coordinates(smoke_study_directory, monkeypatch):
    path = min(smoke_study_directory.glob("steps/detector-*/detector.ckpt"), key=lambda path: path.stat().st_mtime)
    detector = syn2real.load_model(path)
    chip = read_grayscale(min(smoke_study_directory.glob("steps/augmented-*/images/*.png")))
    tile = np.pad(chip, ((0, 0), (576, 0)), "median")
    tile = np.dstack([tile, np.zeros_like(tile)]) if detector.uses_range else tile

    def predict_tile(use_bfloat16):
        monkeypatch.setattr(precision, "has_bfloat16", lambda _: use_bfloat16)
        return detector.predict_tile(tile, 0, with_masks=True)

    expected = predict_tile(use_bfloat16=False)[0]
    actual = max(predict_tile(use_bfloat16=True), key=lambda detection: compute_iou(detection.box, expected.box))
    assert expected.box[0] > 512
    assert actual.score != expected.score
    assert actual.score == pytest.approx(expected.score, abs=0.03)
    assert actual.box == pytest.approx(expected.box, abs=0.5)
