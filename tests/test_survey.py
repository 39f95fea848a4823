import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import rasterio
from helpers import read_csv_rows
from pyproj import Transformer
from rasterio.transform import Affine
from recordings import TARGETS, WGS84_GEOD, SurveyLine, Target, simulate_echoes
from stub_detector import predict_files

import syn2real
from syn2real.cli import main
from syn2real.datasets.sources import read_sources
from syn2real.datasets.storage import open_dataset
from syn2real.errors import InputError
from syn2real.survey import frames, mosaic
from syn2real.survey.reader import SurveyReader
from syn2real.training.checkpoints import Checkpoint


@pytest.mark.parametrize(
    "line_options",
    [
        {},
        {"heading": 200, "layback_m": 25},
        {"layback_m": 25, "is_layback_applied": True},
        {"fix_interval": 20, "oversampling": 3},
        {"ping_interval": 2, "dtype": "u1"},
        {"start": (179.9998, -60), "heading": 90, "dtype": "<f4"},
        {"crs": "EPSG:32619"},
        {"has_heading": False},
        {"has_altitude": False},
        {"is_port_reversed": False},
        {"is_weighted": True, "has_low_frequency": True},
        {"has_separate_side_packets": True},
    ],
    ids=str,
)
def test_contacts_are_within_1_m_in_position_and_20_percent_in_height(line_options):
    line = SurveyLine(**line_options)
    contacts, _ = predict_files(line.write("a.xtf"), crs=line.crs)
    assert len(contacts) == len(TARGETS)
    for target, contact in zip(TARGETS, sorted(contacts, key=lambda contact: contact.instance.box[1]), strict=True):
        measurement, (x0, y0, x1, y1) = contact.measurement, contact.instance.box
        assert line.compute_position_error_m(target, measurement.latitude, measurement.longitude) < 1
        assert measurement.height_m == pytest.approx(target.height_m, rel=0.2)
        assert measurement.length_m == pytest.approx(2 if target.is_cylinder else 1.3, abs=0.7)
        assert 0.2 < measurement.width_m <= measurement.length_m
        expected_sample = (300 + np.sign(target.starboard_m) * np.hypot(target.starboard_m, 5) * 10) * line.oversampling
        assert x0 < expected_sample < x1 and y0 < target.along_m * 10 / line.ping_interval < y1


@pytest.mark.parametrize("pixel_m", [0.07, 0.13])
def test_recording_is_resampled_to_detector_scale(pixel_m):
    line = SurveyLine()
    (read_frame,) = SurveyReader(20, pixel_m)(line.write("a.xtf")).frames
    frame = read_frame()
    assert frame.pixels.shape == pytest.approx((42 / pixel_m, 60 / pixel_m), abs=2)
    assert frame.area_m2 == pytest.approx(42 * 2 * np.sqrt(30**2 - 5**2), rel=0.02)
    near, far = (np.median(frame.pixels[:, round((30 + range_m) / pixel_m)]) for range_m in (8, 28))
    assert near == pytest.approx(far, rel=0.1)  # the recorded amplitudes differ by a factor of 5


@pytest.mark.parametrize("has_fix", [True, False])
def test_object_on_frame_boundary_gives_one_contact(monkeypatch, has_fix):
    monkeypatch.setattr(frames, "FRAME_PX", 220)
    contacts, predictor = predict_files(SurveyLine(targets=(Target(21, 14, 0.5),), has_fix=has_fix).write("a.xtf"))
    assert (len(predictor.areas_m2), len(contacts)) == (2, 1)


def test_merge_sightings_merges_passes_and_keeps_neighbors_separate():
    outbound_line = SurveyLine(targets=(Target(20, 14, 0.5), Target(21.8, 14, 0.5)))
    return_line = SurveyLine(
        targets=(Target(22, 16, 0.5), Target(20.2, 16, 0.5)), start=outbound_line.compute_position(42, 30), heading=210
    )
    contacts, _ = predict_files(outbound_line.write("outbound.xtf"), return_line.write("return.xtf"))
    assert [contact.sightings for contact in contacts] == [2, 2]


def test_measurements_are_none_without_navigation():
    contacts, _ = predict_files(SurveyLine(has_fix=False).write("none.xtf"))
    assert [set(vars(contact.measurement).values()) for contact in contacts] == [{None}] * 4
    contacts, predictor = predict_files(SurveyLine(crs="EPSG:32619").write("metres.xtf"))
    assert [(contact.measurement.latitude, bool(contact.measurement.height_m)) for contact in contacts] == [
        (None, True)
    ] * 4
    assert "positions need --crs" in predictor.reader.warnings[0]


def test_truncated_or_corrupt_recording_yields_readable_contacts():
    content = SurveyLine().write("a.xtf").read_bytes()
    Path("truncated.xtf").write_bytes(content[: len(content) // 2 + 7])
    contacts, predictor = predict_files("truncated.xtf")
    assert (len(contacts), predictor.failures) == (2, [])
    assert predictor.reader.warnings == ["truncated.xtf: it is truncated after 209 pings"]
    Path("corrupt.xtf").write_bytes(content[:20_000] + b"x" * 5000 + content[25_000:])
    contacts, predictor = predict_files("corrupt.xtf")
    assert len(contacts) == 4 and "damaged bytes were skipped" in predictor.failures[0]


def write_mosaic(path, crs, transform, quarter_turns=0, window=np.s_[:, :], dtype="uint8"):
    """Write a GeoTIFF with one object on a 0.1 m grid, and return its highlight's longitude and latitude."""
    amplitudes = simulate_echoes(42, (Target(20, 16, 0.5),))[1, :, 60:] / np.exp(-np.arange(60, 300) / 120)
    pixels = np.rot90((60 * amplitudes).clip(1, 255), quarter_turns)
    row, column = np.unravel_index(cv2.blur(pixels, (5, 5)).argmax(), pixels.shape)
    pixels = np.pad(pixels, ((0, 0), (0, 100)))[window] * (16 if dtype == "uint16" else 1)
    window_transform = transform @ Affine.translation(window[1].start or 0, window[0].start or 0)
    with rasterio.open(path, "w", "GTiff", *pixels.shape[::-1], 1, crs, window_transform, dtype, 0) as raster:
        raster.write(pixels.astype(dtype), 1)
    return Transformer.from_crs(crs, "EPSG:4326", always_xy=True).transform(*(transform @ (column + 0.5, row + 0.5)))


UTM_TRANSFORM = Affine(0.1, 0, 512_000, 0, -0.1, 5_365_000)


@pytest.mark.parametrize(
    ("crs", "transform", "options"),
    [
        ("EPSG:32619", UTM_TRANSFORM, {"quarter_turns": 1}),
        ("EPSG:32619", UTM_TRANSFORM @ Affine.rotation(40), {"dtype": "uint16", "quarter_turns": 2}),
        ("EPSG:4326", Affine(1.8e-6, 0, 5, 0, -0.9e-6, 60), {"dtype": "float32"}),
        ("EPSG:3857", Affine(0.2, 0, 5e5, 0, -0.2, 8.4e6), {"quarter_turns": 3}),
    ],
)
def test_mosaic_contacts_are_georeferenced_for_any_shadow_direction(crs, transform, options):
    expected_position = write_mosaic("a.tif", crs, transform, **options)
    (contact,), predictor = predict_files("a.tif", pixel_m=0.11)
    assert WGS84_GEOD.inv(*expected_position, contact.measurement.longitude, contact.measurement.latitude)[2] < 1
    assert contact.measurement.height_m is None
    assert sum(predictor.areas_m2) == pytest.approx(42 * 24, rel=0.03)


def test_overlapping_mosaic_tiles_give_one_contact():
    write_mosaic("a.tif", "EPSG:32619", UTM_TRANSFORM, window=np.s_[:260, :])
    write_mosaic("b.tif", "EPSG:32619", UTM_TRANSFORM, window=np.s_[150:, 20:])
    assert [contact.sightings for contact in predict_files("a.tif", "b.tif")[0]] == [2]


def test_mosaics_over_limits_are_rejected(monkeypatch):
    write_mosaic("coarse.tif", "EPSG:32619", UTM_TRANSFORM @ Affine.scale(20))
    write_mosaic("large.tif", "EPSG:32619", UTM_TRANSFORM)
    monkeypatch.setattr(mosaic, "MAX_PIXELS", 1000)
    coarse, large = predict_files("coarse.tif", "large.tif")[1].failures
    assert "too coarse" in coarse and "limit of 1,000 pixels" in large


def test_predict_writes_geojson_for_directory_and_reports_invalid_file(smoke_run_directory, tmp_path, capsys):
    (survey_directory := tmp_path / "survey").mkdir()
    short_line = SurveyLine(length_m=12, targets=())
    short_line.write(survey_directory / "<b>line.XTF")
    replace(short_line, has_fix=False).write(survey_directory / "no_fix.xtf")
    (survey_directory / "bad.xtf").write_text("text")
    output_directory = tmp_path / "out"
    model = smoke_run_directory / "detector.ckpt"
    arguments = ["predict", survey_directory, "--model", model, "--out", output_directory, "--min_score", 0]
    assert main([str(argument) for argument in arguments]) == 2
    captured = capsys.readouterr()
    assert "bad.xtf: not an XTF recording" in captured.err
    assert captured.out.count("assumed to be about 2 m") == 1
    assert "a km²" in captured.out
    rows, features = (
        read_csv_rows(output_directory / "contacts.csv"),
        json.loads((output_directory / "contacts.geojson").read_text())["features"],
    )
    located_rows = [row for row in rows if row["latitude"]]
    assert {row["image"] for row in rows} == {"<b>line.XTF", "no_fix.xtf"}
    assert {row["image"] for row in located_rows} == {"<b>line.XTF"}
    assert [feature["geometry"]["coordinates"] for feature in features] == [
        pytest.approx([float(row["longitude"]), float(row["latitude"])], abs=1e-9) for row in located_rows
    ]
    page = (output_directory / "review.html").read_text(encoding="utf-8")
    assert page.count("data:image/jpeg") == len(rows) and "<b>" not in page
    shutil.unpack_archive(syn2real.export(output_directory, tmp_path / "zip"), tmp_path / "unpacked")
    assert len(read_sources([tmp_path / "unpacked"]).scenes) == 2


@pytest.mark.usefixtures("fast_evaluation")
def test_run_accepts_recording_as_site_and_reads_scale_from_geotiffs(write_yolo_dataset, capsys):
    for path in write_yolo_dataset(count=4).glob("*.png"):
        pixels = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        with rasterio.open(
            path.with_suffix(".tif"), "w", "GTiff", 384, 160, 1, "EPSG:32619", UTM_TRANSFORM @ Affine.scale(2), "uint8"
        ) as raster:
            raster.write(pixels, 1)
        path.unlink()
    overrides = {"detector.backbone": "test_resnet", "detector.steps": 1, "detector.threshold": 0.01}
    site = SurveyLine().write("a.xtf")
    detector = syn2real.run("labelled", "out", preset="smoke", overrides=overrides, site=site, synthetic=0)
    checkpoint = Checkpoint.read(detector, "detector")
    pixel_m = checkpoint.metadata.metres_per_px
    assert pixel_m * checkpoint.content["hyper_parameters"]["preprocessing"]["scale"] == pytest.approx(0.2, rel=0.01)
    assert [scene.size[1] for scene in open_dataset(Path("out/site")).scenes] == pytest.approx(
        [42 / pixel_m] * 2, abs=2
    )
    metrics = checkpoint.metadata.scores["validation"]["metrics"]
    assert metrics["false_alarms_at_threshold"] > 0
    assert metrics["false_alarms_per_km2"] == pytest.approx(
        metrics["false_alarms_at_threshold"] / (0.0768 * 0.032), rel=0.01
    )
    assert "assumed" not in capsys.readouterr().out


def test_reader_reports_missing_survey_extra(monkeypatch):
    write_mosaic("a.tif", "EPSG:32619", UTM_TRANSFORM)
    path = SurveyLine().write("a.xtf")
    for name in ("pyxtf", "rasterio"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match=r"a\.xtf: XTF needs the survey extra"):
        SurveyReader(20, 0.1)(path)
    assert "searched as a plain image" in SurveyReader(20, 0.1)(Path("a.tif")).warnings[0]


def test_real_recording_locates_wreck_to_starboard(real_data):
    (read_frame,) = SurveyReader(20, 0.1)(real_data / "xtf/scotsman-iver2.xtf").frames
    frame = read_frame()
    row = next(row for row in range(len(frame.pixels)) if frame.to_file_box((0, row, 1, row + 1))[1] >= 281)
    measurement = frame.measure_contact((420, row - 5, 440, row + 5))
    bearing, _, distance_m = WGS84_GEOD.inv(
        -68.8281717, 48.4457067, measurement.longitude, measurement.latitude
    )  # from ping 281's fix
    assert bearing == pytest.approx(345.3 + 90 - 360, abs=5) and distance_m == pytest.approx(12, abs=1.5)
