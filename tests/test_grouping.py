"""Grouping of duplicate and overlapping frames by perceptual hash."""

import csv
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from syn2real.datasets.deduplication import Grouping, compute_perceptual_hash, group_images

DATA_DIRECTORY = os.environ.get("SYN2REAL_TEST_DATA", "")
requires_data = pytest.mark.skipif(not DATA_DIRECTORY, reason="SYN2REAL_TEST_DATA is not set")
FLIPS = [(), (0,), (1,), (0, 1)]


def create_seabed(seed, height=400, width=400):
    """Create a waterfall with random relief and speckle. The gain profile and nadir are the same for every seed."""
    rng = np.random.default_rng(seed)
    relief = 1 + 0.2 * cv2.resize(rng.normal(size=(height // 8, width // 8)), (width, height))
    range_fraction = np.abs(np.linspace(-1, 1, width))
    gain = np.where(range_fraction < 0.1, 2, 140 - 100 * range_fraction)
    return (relief * gain * rng.normal(1, 0.25, (height, width))).clip(0, 255).astype(np.uint8)


def resize_and_recompress(image, side_px):
    resized = cv2.resize(image, (side_px, side_px), interpolation=cv2.INTER_AREA)
    return cv2.imdecode(cv2.imencode(".jpg", resized, [cv2.IMWRITE_JPEG_QUALITY, 75])[1], cv2.IMREAD_GRAYSCALE)


def hash_and_group(*images):
    return group_images([compute_perceptual_hash(image) for image in images])


def create_singleton_grouping(count):
    """Return the grouping in which no two images share a scene or a strip."""
    return Grouping(list(range(count)), list(range(count)))


def assign_ids(labels):
    """Number the distinct labels from 0, in order of first appearance."""
    return [list(dict.fromkeys(labels)).index(label) for label in labels]


def test_group_images_accepts_zero_or_one_frame():
    assert hash_and_group() == create_singleton_grouping(0)
    assert hash_and_group(create_seabed(0)) == create_singleton_grouping(1)


@pytest.mark.parametrize("flip", FLIPS)
@pytest.mark.parametrize(("height", "side_px"), [(400, 160), (400, 640), (640, 256)])
def test_group_images_merges_duplicates_into_one_scene(flip, height, side_px):
    frame = create_seabed(0, height)
    assert hash_and_group(frame, create_seabed(1), resize_and_recompress(np.flip(frame, flip), side_px)) == Grouping(
        [0, 1, 0], [0, 1, 0]
    )


@pytest.mark.parametrize("flip", FLIPS)
@pytest.mark.parametrize("shift", [4, 200, 360])
def test_group_images_merges_overlapping_frames_into_strip_only(flip, shift):
    track = create_seabed(0, 800)
    next_frame = resize_and_recompress(np.flip(track[shift : shift + 400], flip), 256)
    assert hash_and_group(track[:400], next_frame) == Grouping([0, 1], [0, 0])


def test_group_images_separates_adjacent_frames():
    assert hash_and_group(*np.split(create_seabed(0, 1600), 4)) == create_singleton_grouping(4)


def test_group_images_finds_overlap_across_frame_heights():
    track = create_seabed(0, 1400)
    assert hash_and_group(track[:400], track[320:1200], track[1100:]) == Grouping([0, 1, 2], [0, 0, 0])


@pytest.mark.parametrize("replacement", [0, create_seabed(1)[:100]], ids=["blanked", "replaced"])
def test_group_images_treats_partly_modified_frame_as_new_scene(replacement):
    changed = create_seabed(0)
    changed[:100] = replacement
    assert hash_and_group(create_seabed(0), changed) == Grouping([0, 1], [0, 0])


def test_group_images_treats_independent_speckle_as_new_scene():
    frame = create_seabed(0)
    second_pass = (frame * np.random.default_rng(1).normal(1, 0.35, frame.shape)).clip(0, 255).astype(np.uint8)
    assert hash_and_group(frame, second_pass) == Grouping([0, 1], [0, 0])


def test_group_images_merges_many_duplicates():
    hashes = [compute_perceptual_hash(create_seabed(0)), compute_perceptual_hash(create_seabed(1))]
    assert group_images(hashes * 20) == Grouping([0, 1] * 20, [0, 1] * 20)


def test_group_images_separates_textureless_frames():
    profile = np.tile(create_seabed(0)[0], (400, 1))
    images = [np.full((64, 64), level, np.uint8) for level in (0, 90, 255)] + [profile, profile.T]
    assert hash_and_group(*images, *images) == create_singleton_grouping(10)


@pytest.mark.parametrize("background", [0, 255])
@pytest.mark.parametrize("polygon", [[(0, 0), (399, 0), (399, 99), (0, 99)], [(100, 0), (300, 0), (200, 399)]])
def test_group_images_ignores_shared_border_and_still_finds_duplicate(background, polygon):
    polygon_mask = cv2.fillPoly(np.zeros((400, 400), np.uint8), [np.array(polygon)], 1)
    images = [np.where(polygon_mask, create_seabed(seed), background) for seed in range(8)]
    assert hash_and_group(*images, resize_and_recompress(images[0], 300)) == Grouping([*range(8), 0], [*range(8), 0])


@pytest.mark.parametrize("shape", [(16, 16), (32, 32), (16, 900), (900, 16)])
def test_group_images_has_no_chance_matches_between_small_frames(shape):
    images = [create_seabed(seed, *shape) for seed in range(40)]
    assert hash_and_group(*images, np.flip(images[0])) == Grouping([*range(40), 0], [*range(40), 0])


def test_perceptual_hash_is_thread_safe():
    images = [create_seabed(seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as executor:
        for image, threaded_hash in zip(images, executor.map(compute_perceptual_hash, images), strict=True):
            assert np.array_equal(threaded_hash.texture, compute_perceptual_hash(image).texture)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 10_000),
    step=st.integers(130, 230),
    selections=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 1), st.sampled_from(FLIPS)), max_size=10),
)
def test_group_images_recovers_source_tracks_in_any_order(seed, step, selections):
    tracks = [create_seabed(seed + track, 512, 256) for track in range(3)]
    grouping = hash_and_group(
        *(np.flip(tracks[track][frame_index * step :][:256], flip) for track, frame_index, flip in selections)
    )
    assert grouping == Grouping(
        assign_ids([selection[:2] for selection in selections]), assign_ids([selection[0] for selection in selections])
    )


@requires_data
def test_group_images_matches_correlation_reference_on_santos():
    rows = list(csv.DictReader(Path(DATA_DIRECTORY, "santos-scenes.csv").read_text().splitlines()))
    grouping = group_images(
        [
            compute_perceptual_hash(cv2.imread(f"{DATA_DIRECTORY}/santos/{row['image']}", cv2.IMREAD_GRAYSCALE))
            for row in rows
        ]
    )
    assert grouping.scene == assign_ids([row["scene"] for row in rows])
    actual_pairs, expected_pairs = (
        {(first, second) for first, second in combinations(range(len(rows)), 2) if strips[first] == strips[second]}
        for strips in (grouping.strip, [row["strip"] for row in rows])
    )
    assert expected_pairs
    assert len(actual_pairs & expected_pairs) >= 0.999 * len(actual_pairs | expected_pairs)


@requires_data
def test_group_images_keeps_forward_looking_frames_distinct():
    paths = sorted(Path(DATA_DIRECTORY, "watertank", "Images").glob("*.png"))
    grouping = group_images([compute_perceptual_hash(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)) for path in paths])
    assert len(set(grouping.scene)) == len(paths) > 0
    assert np.bincount(grouping.strip).max() <= 10
