"""No pixel, nodata value or unit changes how the rest of an image is read."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import colormaps
from PIL import Image
from stub_detector import create_seabed

from syn2real.datasets.images import list_pages, read_grayscale, to_grayscale
from syn2real.errors import InputError
from syn2real.sonar.intensity import find_surveyed_pixels

SEABED = create_seabed().clip(min=8)
CONTINUOUS_SEABED = SEABED + np.random.default_rng(0).uniform(-0.5, 0.5, SEABED.shape)
ENCODINGS = {
    "8 bits in 16": lambda values: values.astype(np.uint16),
    "12 bits": lambda values: np.rint(values * (4095 / 255)).astype(np.uint16),
    "16 bits": lambda values: values.astype(np.uint16) * 257,
    "times 100": lambda values: values.astype(np.int32) * 100,
    "float": lambda values: values.astype(np.float32),
    "volts": lambda values: values * 3.7e-6,
    "decibels": lambda values: (20 * np.log10(values / 200)).astype(np.float32),
    "negative decibels": lambda values: 20 * np.log10(values / 1e5),
    "positive decibels": lambda values: 20 * np.log10(values * 30.0),
}


def compute_max_difference(first, second):
    return np.abs(first.astype(int) - second).max()


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("outlier_region", [np.s_[:0], np.s_[5, 5], np.s_[:, 7], np.s_[:, :95]], ids=str)
def test_8_bit_levels_are_recovered_despite_unit_and_outliers(encoding, outlier_region):
    values, is_intact = ENCODINGS[encoding](SEABED), np.ones(SEABED.shape, bool)
    is_intact[outlier_region] = False
    for outlier in (0, -9999, 1e6, 3.4e38, np.nan, -np.inf) if values.dtype.kind == "f" else (0, 12345, 65535):
        values[outlier_region] = outlier
        assert compute_max_difference(to_grayscale(values)[is_intact], SEABED[is_intact]) == 0, outlier


@settings(max_examples=40)
@given(exponent=st.floats(-9, 9), is_decibels=st.booleans(), outlier=st.floats(width=32))
def test_continuous_values_are_independent_of_unit_and_of_any_one_pixel(exponent, is_decibels, outlier):
    values = CONTINUOUS_SEABED * 10**exponent
    values = 20 * np.log10(CONTINUOUS_SEABED) + 10 * exponent if is_decibels else values
    values[0, 0] = outlier
    expected = (CONTINUOUS_SEABED * 64 / np.median(CONTINUOUS_SEABED)).round()
    assert compute_max_difference(to_grayscale(values)[1:], expected[1:]) <= 1


def test_files_with_hot_pixel_or_decibels_match_the_8_bit_image():
    hot = SEABED.astype(np.uint16)
    hot[0, 0] = 65535
    Image.fromarray(hot).save("hot.png")
    tifffile.imwrite("decibels.tif", ENCODINGS["decibels"](SEABED))
    tifffile.imwrite("int8.tif", ENCODINGS["decibels"](SEABED).round().astype(np.int8))
    for name in ("hot.png", "decibels.tif"):
        assert (read_grayscale(Path(name))[1:] == SEABED[1:]).all()
    assert np.corrcoef(read_grayscale(Path("int8.tif")).ravel(), SEABED.ravel())[0, 1] > 0.98


def test_signed_values_that_are_not_decibels_are_refused():
    tifffile.imwrite("a.tif", SEABED / 127.5 - 1)
    with pytest.raises(InputError, match=r"a\.tif: .*neither amplitudes nor decibels"):
        read_grayscale(Path("a.tif"))


@pytest.mark.parametrize("margin_color", [0, 255])
def test_margin_does_not_hide_colormap(margin_color):
    image = np.pad(colormaps["jet"](SEABED, bytes=True)[..., :3], ((0, 0), (0, 200), (0, 0)))
    image[:, 200:] = margin_color
    assert np.abs(to_grayscale(image)[:, :200].astype(int) - SEABED).mean() < 2


def test_blue_annotation_on_gray_image_is_not_a_colormap():
    image = np.dstack([SEABED] * 3)
    image[:20] = 0, 0, 255
    assert (to_grayscale(image)[20:] == SEABED[20:]).all()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_every_tiff_page_is_readable_and_overviews_are_skipped(dtype):
    with tifffile.TiffWriter("a.tif") as writer:
        writer.write(SEABED.astype(dtype))
        writer.write(SEABED[::4, ::4].astype(dtype), subfiletype=1)
        writer.write(SEABED[:150].astype(dtype))
    assert list_pages(Path("a.tif")) == [0, 2]
    assert (read_grayscale(Path("a.tif"), 2) == SEABED[:150]).all()


@settings(max_examples=30)
@given(color=st.integers(0, 255), width=st.integers(3, 150), quarter_turns=st.integers(0, 3))
def test_constant_margin_of_any_color_and_width_is_unsurveyed(color, width, quarter_turns):
    image = np.pad(create_seabed(), ((0, 0), (0, width)), constant_values=color)
    is_surveyed = np.rot90(find_surveyed_pixels(np.rot90(image, quarter_turns).copy()), -quarter_turns)
    assert is_surveyed[:, :199].all()
    assert not is_surveyed[:, 200:].any()
