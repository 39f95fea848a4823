"""Mosaics as GIS and survey programs save them."""

import os
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from matplotlib import colormaps
from PIL import Image
from pyproj import CRS, Geod, Transformer
from rasterio.transform import Affine
from stub_detector import create_seabed, predict_files

from syn2real.survey import frames, raster
from syn2real.survey.reader import SurveyReader

SEABED = create_seabed()
UTM_CRS, UTM_TRANSFORM = "EPSG:32632", Affine(0.1, 0, 500_000, 0, -0.1, 6_000_000)
HIGHLIGHT_POSITION = Transformer.from_crs(UTM_CRS, "EPSG:4326", always_xy=True).transform(500_010.3, 5_999_990.4)


def write_mosaic(values, crs=UTM_CRS, transform=UTM_TRANSFORM, name="a.tif", **options):
    bands = np.moveaxis(np.atleast_3d(values), 2, 0)
    with rasterio.open(name, "w", "GTiff", *bands.shape[::-1], crs, transform, values.dtype, **options) as dataset:
        dataset.write(bands)
    return Path(name)


def add_margin(values, color):
    return np.concatenate([values, np.full_like(values, color)], axis=1)


def read_frames(path):
    return [read_frame() for read_frame in SurveyReader(20, 0.1)(path).frames]


def assert_highlight_is_located(contacts):
    ((longitude, latitude),) = [(contact.measurement.longitude, contact.measurement.latitude) for contact in contacts]
    assert Geod(ellps="WGS84").inv(longitude, latitude, *HIGHLIGHT_POSITION)[2] < 0.3


@pytest.mark.parametrize(
    ("values", "margin", "nodata"),
    [
        (SEABED, 255, 255),
        (SEABED, 0, 0),
        (SEABED, 255, None),
        (SEABED, 128, None),
        (SEABED, 255, 0),
        (np.dstack([SEABED] * 3), (200, 220, 255), None),
        (SEABED.astype(np.uint16), 65535, 65535),
        (SEABED.astype(np.uint16), 65535, None),
        (SEABED / np.float32(255), -9999, None),
        (SEABED / np.float32(255), np.nan, None),
        (20 * np.log10(SEABED.clip(min=0.1) / 200), 0, None),
        (20 * np.log10(SEABED.clip(min=0.1) / 200), -9999, -9999),
    ],
)
def test_margin_is_not_seabed_and_does_not_change_the_swath(values, margin, nodata):
    (frame,) = read_frames(write_mosaic(add_margin(values, margin), nodata=nodata))
    assert frame.area_m2 == pytest.approx(400, rel=0.005)
    assert (frame.pixels[:, :199] == SEABED[:, :199]).all()
    assert (frame.pixels[:, 200:] == np.median(SEABED)).all()


def test_shadow_that_merges_with_the_margin_keeps_its_contact():
    contacts, _ = predict_files(write_mosaic(add_margin(SEABED[:, :126], 0), nodata=0))
    assert_highlight_is_located(contacts)


@pytest.mark.parametrize("nodata", [0, None])
def test_jet_mosaic_is_inverted_before_averaging_and_keeps_its_area(nodata, monkeypatch):
    monkeypatch.setattr(raster, "STRIP_PIXELS", 50_000)
    values = add_margin(colormaps["jet"](SEABED, bytes=True)[..., :3], 0)
    (frame,) = read_frames(write_mosaic(values, transform=UTM_TRANSFORM @ Affine.scale(0.5), nodata=nodata))
    assert frame.area_m2 == pytest.approx(100, rel=0.01)
    assert np.abs(frame.pixels[:, :100] - SEABED.reshape(100, 2, 100, 2).mean((1, 3))).mean() < 2


def test_all_frames_share_one_intensity_scale(monkeypatch):
    monkeypatch.setattr(frames, "FRAME_PX", 300)
    values = np.random.default_rng(0).gamma(10, 1, (100, 900)) * np.repeat([1, 2, 2], 300)
    first, _, last = read_frames(write_mosaic(values))
    assert np.median(last.pixels) / np.median(first.pixels[:, :300]) == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize(
    ("name", "world_suffix", "crs_source"),
    [
        ("a.tif", ".tfw", "aux"),
        ("a.TIF", ".TFW", "prj"),
        ("a.png", ".pgw", "prj"),
        ("a.jpg", ".wld", "option"),
        (os.fsdecode(b"caf\xe9.tif"), ".tfw", "aux"),
    ],
    ids=ascii,
)
def test_world_file_georeferences_a_plain_image(name, world_suffix, crs_source):
    Image.fromarray(SEABED).save(path := Path(name))
    path.with_suffix(world_suffix).write_text("0.1\n0\n0\n-0.1\n500000.05\n5999999.95\n")
    if crs_source == "aux":
        Path(f"{name}.aux.xml").write_text(f"<PAMDataset><SRS>{CRS(UTM_CRS).to_wkt('WKT1_GDAL')}</SRS></PAMDataset>")
    elif crs_source == "prj":
        path.with_suffix(".prj").write_text(CRS(UTM_CRS).to_wkt("WKT1_ESRI"))
    else:
        assert "names no coordinate system (pass --crs)" in SurveyReader(20, 0.1)(path).warnings[0]
    contacts, predictor = predict_files(path, crs=UTM_CRS if crs_source == "option" else None)
    assert predictor.failures == []
    assert_highlight_is_located(contacts)
    assert sum(predictor.areas_m2) == pytest.approx(400, rel=0.01)


def test_longitude_of_0_to_360_degree_grid_is_wrapped():
    (contact,), _ = predict_files(write_mosaic(SEABED, "EPSG:4326", Affine(0.9e-6, 0, 200, 0, -0.9e-6, 0)))
    assert contact.measurement.longitude == pytest.approx(-160 + 103 * 0.9e-6, abs=2e-6)


def test_unread_pages_and_bands_are_errors():
    write_mosaic(np.dstack([SEABED] * 2), name="bands.tif")
    tifffile.imwrite(write_mosaic(SEABED, name="pages.tif"), SEABED, append="force")
    contacts, predictor = predict_files("bands.tif", "pages.tif")
    assert contacts
    assert "last 1 of 2 bands" in predictor.failures[0] and "only page 1" in predictor.failures[1]


def test_mosaic_with_no_data_is_named():
    _, predictor = predict_files(write_mosaic(np.full((100, 100), np.nan), nodata=np.nan))
    assert predictor.failures == [] and "no surveyed seabed" in predictor.reader.warnings[0]
