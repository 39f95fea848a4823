"""`predict` accounts for every input file, and its outputs are neither lost nor stale."""

import csv
import json
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from stub_detector import StubShadowDetector, create_seabed, predict_files

from syn2real.cli import main
from syn2real.commands import predict, survey_prediction
from syn2real.datasets.formats.predictions import read_predictions
from syn2real.errors import InputError
from syn2real.inference.onnx import InferenceMetadata
from syn2real.structures.scenes import Instance
from syn2real.visualization import images

SEABED = create_seabed()
COMMAND = ["predict", "in", "--model", "stub", "--out", "out"]


@pytest.fixture(autouse=True)
def use_stub_detector(monkeypatch):
    metadata = InferenceMetadata("run", 0.3, False, 0.1, 20)
    monkeypatch.setattr(predict, "_load_detector", lambda model: (StubShadowDetector(), metadata))


def write_images(*names, pixels=SEABED):
    for name in names:
        (path := Path("in", name)).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def read_rows(name):
    with Path("out", name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_statuses():
    return {row["file"]: row["status"] for row in read_rows("files.csv")}


def list_pictures():
    return sorted(path.relative_to("out/pictures").as_posix() for path in Path("out/pictures").rglob("*.png"))


def test_every_image_is_read_and_unsupported_recording_fails_the_command(run_expecting_error):
    write_images(*(names := ["a.png", "b.gif", "c.jp2", "d.jfif"]))
    Path("in/<b>line.sdf").write_bytes(b"\xff" * 100)
    assert "<b>line.sdf: not processed" in run_expecting_error(*COMMAND)
    assert [row["image"] for row in read_rows("contacts.csv")] == names
    assert read_statuses() == dict.fromkeys(names, "used") | {"<b>line.sdf": "not understood"}
    assert "&lt;b&gt;line.sdf: not processed" in Path("out/review.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("options", [[], ["--contacts_only"]])
def test_harmless_files_are_listed_and_do_not_fail(options):
    write_images("day/=a.png")
    write_images("day/thumbnail.png", pixels=SEABED[:4, :4])
    for name in ("README", "day/=a.txt", "day/Thumbs.db", "day/.DS_Store"):
        Path("in", name).write_text("text")
    assert main(COMMAND + options) == 0
    assert {row["file"]: (row["status"], row["contacts"]) for row in read_rows("files.csv")} == {
        "./=a.png": ("used", "1"),
        "thumbnail.png": ("used", "0"),
        **dict.fromkeys(["../README", "./=a.txt", "Thumbs.db", ".DS_Store"], ("ignored", "")),
    }


def test_no_contacts_file_is_written_if_nothing_was_searched(run_expecting_error):
    write_images("a.png")
    assert main(COMMAND) == 0
    Path("in/a.png").write_text("text")
    assert "a.png: cannot read" in run_expecting_error(*COMMAND)
    assert [path.name for path in Path("out").glob("[!.]*")] == ["files.csv"]
    assert read_statuses() == {"a.png": "failed"}
    write_images("a.png")
    assert main([*COMMAND, "--min_score", "0.2"]) == 0


def test_every_tiff_page_has_its_own_contacts_and_bad_page_is_named(run_expecting_error):
    Path("in").mkdir()
    with tifffile.TiffWriter("in/a.tif") as writer:
        for pixels in (SEABED, SEABED / np.float32(128) - 1, SEABED.astype(np.uint16)):
            writer.write(pixels)
    assert "only 2 of its 3 frames" in run_expecting_error(*COMMAND)
    assert [row["image"] for row in read_rows("contacts.csv")] == ["a.tif", "a.tif page 3"]
    assert [(row["status"], row["contacts"]) for row in read_rows("files.csv")] == [("partly used", "2")]
    assert [len(scene.instances) for scene in read_predictions(Path("out")).scenes] == [1, 1]


def test_edited_contacts_file_is_never_overwritten(run_expecting_error):
    write_images("a.png")
    assert main(COMMAND) == main(COMMAND) == 0
    (path := Path("out/contacts.csv")).write_text(edited := path.read_text() + "checked by diver\n")
    assert "contacts.csv: was edited" in run_expecting_error(*COMMAND)
    assert path.read_text() == edited
    path.rename("out/reviewed.csv")
    assert main(COMMAND) == 0
    assert Path("out/reviewed.csv").read_text() == edited and len(read_rows("contacts.csv")) == 1


def test_results_of_earlier_release_are_moved_to_a_backup():
    write_images("a.png", "b.png")
    main(COMMAND)
    Path("out/.syn2real-predict-digests.json").unlink()
    Path("out/contacts.csv").write_text("edited")
    Path("in/b.png").unlink()
    assert main(COMMAND) == 0
    assert Path("out/previous-1/contacts.csv").read_text() == "edited"
    assert list_pictures() == ["a.png.png"]


def test_repeat_removes_stale_pictures_and_keeps_the_users_files():
    write_images("a.png", "day/b.png", "c.png")
    main(COMMAND)
    Path("out/pictures/annotated.png").write_text("mine")
    Path("in/day/b.png").unlink()
    write_images("c.png", pixels=create_seabed(objects=()))
    assert main(COMMAND) == 0
    assert list_pictures() == ["a.png.png", "annotated.png"] and not Path("out/pictures/day").exists()


def test_interrupted_repeat_leaves_the_earlier_results(monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    write_images("a.png")
    main(COMMAND)
    write_images("b.png")
    with monkeypatch.context() as patch:
        patch.setattr(predict, "render_page", interrupt)
        assert main(COMMAND) == 130
    assert (len(read_rows("contacts.csv")), list_pictures()) == (1, ["a.png.png"])
    assert main(COMMAND) == 0


def test_output_directory_inside_the_input_is_not_searched():
    write_images("a.png")
    for _ in range(2):
        assert main([*COMMAND[:-1], "in/out"]) == 0
    assert len(Path("in/out/contacts.csv").read_text().splitlines()) == 2


def test_predictions_of_replaced_image_are_refused():
    write_images("a.png")
    main(COMMAND)
    write_images("a.png", pixels=create_seabed(seed=1))
    with pytest.raises(InputError, match=r"a\.png: has changed since"):
        read_predictions(Path("out"))


def test_long_and_non_utf8_names_have_distinct_pictures_and_valid_text():
    long_names = ["x" * 248 + "1.png", "x" * 248 + "2.png", "é" * 125 + ".png"]
    write_images(*long_names, os.fsdecode(b"caf\xe9.png"), os.fsdecode(b"\xe8" * 200 + b"/b.png"))
    assert main(COMMAND) == 0
    expected_names = {*long_names, "caf%E9.png", "%E8" * 200 + "/b.png"}
    assert {row["image"] for row in read_rows("contacts.csv")} == set(read_statuses()) == expected_names
    assert {entry["file_name"] for entry in json.loads(Path("out/images.json").read_text())["images"]} == expected_names
    assert len(list_pictures()) == len(read_predictions(Path("out")).scenes) == 5


def test_image_over_side_limit_is_named_and_costs_no_other_result(run_expecting_error):
    write_images("a.png")
    content = bytearray(Path("in/a.png").read_bytes())
    struct.pack_into(">II", content, 16, 128, 2_000_000)
    struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    Path("in/0.png").write_bytes(content)
    assert "128 x 2000000 is over the limit" in run_expecting_error(*COMMAND)
    assert read_statuses() == {"0.png": "failed", "a.png": "used"} and len(read_rows("contacts.csv")) == 1


def test_unexpected_exception_fails_only_its_own_file(monkeypatch, run_expecting_error):
    def predict_unless_narrow(detector, image, *arguments):
        if image.shape[1] < 100:
            raise MemoryError
        return predict_image(detector, image, *arguments)

    predict_image = survey_prediction.predict_image
    monkeypatch.setattr(survey_prediction, "predict_image", predict_unless_narrow)
    write_images("a.png", pixels=SEABED[:, :50])
    write_images("b.png")
    assert "a.png: cannot process it: MemoryError" in run_expecting_error(*COMMAND)
    assert read_statuses() == {"a.png": "failed", "b.png": "used"}


def test_strips_give_the_contacts_of_the_whole_image(monkeypatch):
    write_images("a.png", pixels=create_seabed((1400, 100), [(30, 100), (30, 634), (50, 1290)]))
    whole_boxes = sorted(contact.instance.box for contact in predict_files("in/a.png")[0])
    monkeypatch.setattr(survey_prediction, "MAX_STRIP_PIXELS", 64_000)
    strip_boxes = sorted(contact.instance.box for contact in predict_files("in/a.png")[0])
    assert len(whole_boxes) == 3
    np.testing.assert_allclose(sorted(strip_boxes, key=max), sorted(whole_boxes, key=max), atol=1.5)


def test_margin_of_plain_image_is_not_searched_area(capsys):
    write_images("a.png", pixels=np.pad(SEABED, ((0, 0), (0, 200)), constant_values=255))
    main(COMMAND)
    assert "of the 0.0004 km² searched" in capsys.readouterr().out


def test_overlay_of_long_waterfall_keeps_its_width():
    waterfall = np.tile(create_seabed((128, 512), ()), (300, 1))
    ((suffix, overlay),) = images.draw_overlay_parts(waterfall, [Instance((9, 9, 30, 30), "mine")])
    assert (suffix, overlay.shape) == ("", (38_400, 512, 3))


@pytest.mark.parametrize("axis", ["x", "y"])
def test_overlay_of_longer_image_has_a_part_for_each_region_with_contacts(axis, monkeypatch):
    monkeypatch.setattr(images, "MAX_PART_PX", 2000)
    image, box = np.ones((9000, 100), np.uint8), (20, 4500, 40, 4520)
    image, box = (image, box) if axis == "y" else (image.T.copy(), (4500, 20, 4520, 40))
    ((suffix, overlay),) = images.draw_overlay_parts(image, [Instance(box, "mine")])
    assert suffix == f"{axis} 0003840"
    assert tuple(overlay[(680, 40) if axis == "y" else (40, 680)]) == images.PREDICTION_COLOR
