import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from syn2real.errors import InputError
from syn2real.sonar.geometry import (
    PIXEL_M,
    compute_column_ranges_m,
    compute_echo_intensity,
    compute_ground_range,
    compute_insonified_mask,
    compute_slant_range,
)
from syn2real.sonar.shapes import create_cylinder, sample_cone, sample_cylinder
from syn2real.sonar.simulator import CLASSES, Seabed, add_rocks, place_object, simulate_scene

property_settings = settings(max_examples=30, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**32 - 1)
altitudes_m = st.floats(3, 6)


def create_flat_seabed(ping_count=48, column_count=256):
    shape = (2, ping_count, column_count)
    return Seabed(np.zeros(shape), np.ones(shape), np.zeros(shape, dtype=bool))


def compute_echoes(seabed, altitude_m):
    return np.stack(
        [compute_echo_intensity(seabed.height_m[side], seabed.reflectivity[side], altitude_m) for side in (0, 1)]
    )


def place_with_retries(rng, seabed, altitude_m, body_m):
    return next(mask for _ in range(100) if (mask := place_object(rng, seabed, altitude_m, body_m)) is not None)


@pytest.fixture(scope="module")
def scenes():
    return [simulate_scene(np.random.default_rng(seed), height=128, objects=4) for seed in range(16)]


@property_settings
@given(st.floats(0, 200), st.floats(1, 40))
def test_slant_and_ground_range_round_trip(ground_m, altitude_m):
    assert compute_ground_range(compute_slant_range(ground_m, altitude_m), altitude_m) == pytest.approx(
        ground_m, abs=1e-5
    )


@property_settings
@given(st.floats(0.2, 1), st.integers(60, 250), altitudes_m)
def test_shadow_length_matches_similar_triangles(height_m, column, altitude_m):
    heights_m = np.zeros((1, 400))
    heights_m[0, column] = height_m
    ground_m = compute_column_ranges_m(400)[column]
    expected_length_m = height_m * ground_m / (altitude_m - height_m)

    occluded_columns = np.flatnonzero(~compute_insonified_mask(altitude_m - heights_m))
    assert occluded_columns[0] == column + 1
    assert len(occluded_columns) * PIXEL_M == pytest.approx(expected_length_m, abs=1.01 * PIXEL_M)

    echo = compute_echo_intensity(heights_m, np.ones_like(heights_m), np.array([altitude_m]))[0]
    shadow_end_m = (np.flatnonzero(echo[:-2] < 0.5)[-1] + 1) * PIXEL_M
    assert shadow_end_m == pytest.approx(np.hypot(ground_m + expected_length_m, altitude_m), abs=PIXEL_M)


@property_settings
@given(altitudes_m)
def test_flat_seabed_echo_is_zero_before_first_return_and_uniform_after(altitude_m):
    echo = compute_echoes(create_flat_seabed(ping_count=1), np.array([altitude_m]))[0, 0]
    first_return = int(altitude_m / PIXEL_M)
    assert echo[: first_return - 1].max() == 0
    assert echo[first_return + 2 :] == pytest.approx(1, abs=0.01)


@property_settings
@given(seeds, altitudes_m, st.sampled_from([sample_cone, sample_cylinder]))
def test_object_mask_matches_changed_echoes_within_one_pixel(seed, altitude_m, sample_body):
    rng, seabed, altitude_m = np.random.default_rng(seed), create_flat_seabed(), np.full(48, altitude_m)
    empty_echoes = compute_echoes(seabed, altitude_m)
    mask = place_with_retries(rng, seabed, altitude_m, sample_body(rng))
    # Slopes along the track are central differences, which change the echo up to one ping beyond the body.
    changed = np.abs(compute_echoes(seabed, altitude_m) - empty_echoes) > 1e-6
    assert mask.any()
    assert changed[mask].all()
    assert not changed[~ndimage.binary_dilation(mask, np.ones((1, 3, 3)))].any()


@property_settings
@given(seeds)
def test_add_rocks_preserves_object_echoes(seed):
    rng, seabed, altitude_m = np.random.default_rng(seed), create_flat_seabed(), np.full(48, 4.0)
    mask = place_with_retries(rng, seabed, altitude_m, sample_cone(rng))
    assert mask.any()
    echoes_before = compute_echoes(seabed, altitude_m)
    for _ in range(4):
        add_rocks(rng, seabed, altitude_m)
    assert compute_echoes(seabed, altitude_m)[mask] == pytest.approx(echoes_before[mask], abs=1e-6)


def test_create_cylinder_rotates_with_yaw():
    assert create_cylinder(2.05, 0.33, 0.5, yaw_rad=0, tilt=0).shape == (7, 21)
    assert create_cylinder(2.05, 0.33, 0.5, yaw_rad=np.pi / 2, tilt=0).shape == (21, 7)


@property_settings
@given(seeds, st.integers(192, 400), st.integers(64, 100), st.integers(0, 4))
def test_scene_masks_are_connected_disjoint_and_inside_image(seed, width, height, objects):
    scene = simulate_scene(np.random.default_rng(seed), width, height, objects)
    assert (scene.image.shape, scene.image.dtype) == ((height, width), np.uint8)
    assert len(scene.labels) == len(scene.masks) == objects
    assert np.max(sum(scene.masks)) <= 1
    for mask in scene.masks:
        assert (mask.shape, mask.dtype) == ((height, width), bool)
        assert ndimage.label(mask)[1] == 1
        assert mask[1:-1, 1:-1].sum() == mask.sum()
        assert min(mask.any(axis=0).sum(), mask.any(axis=1).sum()) >= 6


def test_shadows_fall_away_from_nadir_on_both_sides(scenes):
    sides = set()
    for scene in scenes:
        for mask in scene.masks:
            offsets, levels = np.nonzero(mask)[1] - 255.5, scene.image[mask]
            highlight, shadow = levels >= np.percentile(levels, 90), levels <= np.percentile(levels, 20)
            assert abs(offsets[shadow].mean()) > abs(offsets[highlight].mean())
            sides.add(offsets[0] > 0)
    assert sides == {False, True}


def test_water_column_is_dark(scenes):
    for scene in scenes:
        assert scene.image[:, 260:280].mean() < 0.35 * scene.image[:, 330:].mean()


def test_scenes_contain_both_classes_at_documented_size(scenes):
    assert {CLASSES[label] for scene in scenes for label in scene.labels} == {"cone", "cylinder"}
    box_sizes = [(mask.any(axis=0).sum(), mask.any(axis=1).sum()) for scene in scenes for mask in scene.masks]
    assert np.median(box_sizes, axis=0) == pytest.approx([28, 14], rel=0.2)


def test_simulate_scene_is_deterministic_per_seed():
    first, repeated, other = (simulate_scene(np.random.default_rng(seed), 192, 64) for seed in (1, 1, 2))
    assert np.array_equal(first.image, repeated.image)
    assert np.array_equal(first.masks, repeated.masks)
    assert not np.array_equal(first.image, other.image)


@pytest.mark.parametrize(
    ("width", "height", "objects", "expected_message"),
    [(191, 64, 1, "at least"), (192, 63, 1, "at least"), (192, 64, -1, "negative"), (192, 64, 60, "do not fit")],
)
def test_simulate_scene_rejects_invalid_arguments(width, height, objects, expected_message):
    with pytest.raises(InputError, match=expected_message):
        simulate_scene(np.random.default_rng(0), width, height, objects)
