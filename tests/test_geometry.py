"""Boxes, affine transforms and masks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocotools import mask as coco_mask

from syn2real.structures.boxes import Affine, compute_iou
from syn2real.structures.masks import Mask

scales = st.floats(0.2, 5) | st.floats(-5, -0.2)
affines = st.builds(Affine, scales, scales, st.floats(-99, 99), st.floats(-99, 99))
boxes = st.tuples(*[st.floats(0, 50)] * 2, *[st.floats(1, 50)] * 2).map(
    lambda xywh: (*xywh[:2], xywh[0] + xywh[2], xywh[1] + xywh[3])
)
bitmaps = arrays(bool, st.tuples(st.integers(1, 12), st.integers(1, 12))).filter(np.any)


@given(affines, boxes)
def test_affine_inverse_restores_box(affine, box):
    assert affine.invert().transform_box(affine.transform_box(box)) == pytest.approx(box, abs=1e-9)


@given(affines, boxes, boxes)
def test_iou_is_symmetric_and_affine_invariant(affine, first, second):
    transformed_iou = compute_iou(affine.transform_box(first), affine.transform_box(second))
    assert transformed_iou == pytest.approx(compute_iou(second, first), abs=1e-9)


@given(bitmaps)
def test_to_rle_matches_pycocotools_and_round_trips(pixels):
    size = pixels.shape[::-1]
    rle = Mask.from_pixels(pixels).to_rle(size)
    assert rle["counts"] == coco_mask.encode(np.asfortranarray(pixels, np.uint8))["counts"].decode()
    assert (Mask.from_rle(rle, size).to_array((0, 0, *size)) == pixels).all()


@given(bitmaps, st.sampled_from([1, -1]), st.sampled_from([1, -1]), st.integers(-3, 3))
def test_mask_apply_affine_matches_warp_image(pixels, flip_x, flip_y, shift):
    affine = Affine(flip_x, flip_y, 16 + shift, 16)
    warped = affine.warp_image(pixels.astype(np.uint8), (32, 32), fill=0)
    assert warped.sum() == pixels.sum()
    assert (Mask.from_pixels(pixels).apply_affine(affine).to_array((0, 0, 32, 32)) == warped).all()


def test_warp_image_matches_transform_box_when_scaling():
    image = np.zeros((20, 20), np.float32)
    image[4:8, 6:12] = 1
    affine = Affine(-3, 2, 60, 1)
    warped_mask = Mask.from_pixels(affine.warp_image(image, (64, 48), fill=0) >= 0.5)
    assert warped_mask.extent == affine.transform_box((6, 4, 12, 8))


def test_from_polygons_rasterizes_exact_area():
    mask = Mask.from_polygons([[2, 3, 8, 3, 8, 9, 2, 9]], (20, 20))
    assert (mask.extent, mask.values.sum()) == ((2, 3, 8, 9), 36)


def test_warp_image_supports_long_images_and_fills_with_mean():
    image = np.full((40_000, 8), 90, np.uint8)
    assert (Affine.from_center((0, 39_990), (32, 32)).warp_image(image, (32, 32)) == 90).all()
