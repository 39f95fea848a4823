"""Reading YOLO labels, COCO annotations and image files."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from pycocotools import mask as coco_mask

from syn2real.datasets.formats.coco import build_coco_annotations, build_coco_index, read_coco
from syn2real.datasets.formats.parsing import normalize_class_name
from syn2real.datasets.images import read_grayscale, read_image_size
from syn2real.datasets.sources import read_sources
from syn2real.errors import InputError
from syn2real.structures.masks import Mask
from syn2real.structures.scenes import Instance, Scene

CLASS_NAMES = st.text(st.characters(categories=["L", "M", "N", "P", "S", "Zs"])).filter(str.strip)
GRAY_IMAGE = np.random.default_rng(0).integers(0, 256, (50, 100), np.uint8)


def write_and_read_source(files):
    """Write `files` (path -> text, or None for GRAY_IMAGE), and read the directory d as a source."""
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(GRAY_IMAGE).save(name) if text is None else Path(name).write_bytes(text.encode())
    return read_sources([Path("d")])


def create_coco_files(image_fields=None, **annotation_fields):
    entry = {"id": 0, "image_id": 7, "category_id": 3, "bbox": [40, 15, 20, 20], **annotation_fields}
    images = [{"id": 7, "file_name": "a.png", "width": 100, "height": 50, **(image_fields or {})}]
    categories = [{"id": 0, "name": "unused parent"}, {"id": 3, "name": "mine"}]
    return {
        "d/a.png": None,
        "d/x.json": json.dumps({"images": images, "annotations": [entry], "categories": categories}),
    }


@pytest.mark.parametrize(
    "row", ["1 0.5 0.5 0.2 0.4", "\ufeff1\t0.5 0.5  0.2 0.4\r\n\r\n", "1.0 .5 5e-1 .2 .4", "1 .4 .3 .6 .3 .6 .7 .4 .7"]
)
def test_yolo_reader_accepts_row_variants(row):
    dataset = write_and_read_source({"d/a.png": None, "d/a.txt": row, "d/b.PNG": None, "d/b.txt": "", "d/c.png": None})
    assert dataset.classes == ["1"]
    assert [len(scene.instances) for scene in dataset.scenes] == [1, 0, 0]
    assert dataset.scenes[0].instances[0].box == pytest.approx((40, 15, 60, 35))


@pytest.mark.parametrize(
    "names", [{"d/classes.txt": "rock\nminé\n"}, {"d/T/obj.names": "rock\nminé"}, {"d/data.yaml": "names: [no, miné]"}]
)
def test_yolo_reader_finds_class_names_and_labels_directory(names):
    dataset = write_and_read_source({"d/images/t/a.v1.png": None, "d/labels/t/a.v1.txt": "1 .5 .5 .2 .4", **names})
    assert dataset.classes == ["miné"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0 50 25 20 20", "not pixels"),
        ("0 .5 .5 .2", "found 3"),
        ("0 .5 .5 .2 .4 45", "found 5"),
        ("0 .5 .5 nan .4", "fractions"),
        ("0 .5 .5 0,2 .4", "0,2"),
        ("0 .5 .5 -.05 .4", "negative"),
        ("2 .5 .5 .2 .4", "names file"),
    ],
)
def test_yolo_reader_reports_line_of_invalid_row(row, cause):
    with pytest.raises(InputError, match=rf"a\.txt, line 2: .*{cause}"):
        write_and_read_source({"d/a.png": None, "d/a.txt": f"0 .5 .5 .1 .1\n{row}", "d/classes.txt": "a\nb"})


@pytest.mark.parametrize(
    "segmentation",
    [[[40, 15, 60, 15, 60, 35, 40, 35]], {"size": [50, 100], "counts": [2015, *[20, 30] * 19, 20, 2015]}],
)
def test_coco_reader_accepts_polygon_and_rle_masks(segmentation):
    dataset = write_and_read_source(create_coco_files({"width": "100"}, segmentation=segmentation, iscrowd=1))
    (instance,) = dataset.scenes[0].instances
    assert (dataset.classes, instance.mask.extent, instance.mask.values.sum()) == (["mine"], (40, 15, 60, 35), 400)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (create_coco_files(segmentation=[[1, 2, 3, 4]]), "three points"),
        (create_coco_files(segmentation={"size": [5, 5], "counts": [25]}), "not the image's size"),
        (create_coco_files(segmentation={"size": [50, 100], "counts": ""}), "do not add up"),
        (create_coco_files(segmentation={"size": [50, 100], "counts": "52"}), "do not add up"),
        (create_coco_files(category_id=9), "category_id 9"),
        (create_coco_files(bbox=[400, 0, 5, 5]), "outside"),
        (create_coco_files({"width": 640}), "not 640 x 50"),
        (create_coco_files({"file_name": "missing.png"}), "cannot find missing.png"),
        (create_coco_files() | {"d/x.json": '{"images": ['}, "not valid JSON"),
    ],
)
def test_coco_reader_reports_file_and_cause_of_error(files, cause):
    with pytest.raises(InputError, match=rf"x\.json.*{cause}"):
        write_and_read_source(files)


@given(arrays(bool, (40, 6)), st.integers(0, 3), st.integers(0, 3))
def test_from_rle_decodes_pycocotools_output(pixels, left_padding, right_padding):
    pixels = np.pad(pixels, ((0, 0), (left_padding, right_padding)))
    rle = coco_mask.encode(np.asfortranarray(pixels, np.uint8))
    mask = Mask.from_rle(rle | {"counts": rle["counts"].decode()}, pixels.shape[::-1])
    assert (mask.to_array((0, 0, *pixels.shape[::-1])) == pixels).all() if mask else not pixels.any()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(st.integers(0, 90), st.integers(0, 40), st.integers(1, 10), CLASS_NAMES, st.booleans())
def test_coco_document_round_trips(x, y, side_px, label, is_derived):
    Image.fromarray(GRAY_IMAGE).save("a.png")
    mask = Mask.from_pixels(np.tri(side_px, dtype=bool), x, y)
    scenes = [Scene(Path("a.png"), (100, 50), [Instance(mask.extent, label, mask, mask_is_derived=is_derived)])]
    document = build_coco_index([label], scenes, ["a.png"]) | {"annotations": build_coco_annotations([label], scenes)}
    (instance,) = read_coco(Path("x.json"), json.loads(json.dumps(document))).scenes[0].instances
    assert (instance.box, instance.label, instance.mask_is_derived) == (
        mask.extent,
        normalize_class_name(label),
        is_derived,
    )
    assert (instance.mask.values == mask.values).all()


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("16.png", GRAY_IMAGE.astype(np.uint16) * 257),
        ("12.tif", np.rint(GRAY_IMAGE * (4095 / 255)).astype(np.uint16)),
        ("float.tif", GRAY_IMAGE.astype(np.float32) / 255),
        ("color.png", np.dstack([GRAY_IMAGE] * 3)),
    ],
)
def test_read_grayscale_normalizes_bit_depth(name, pixels):
    Image.fromarray(pixels).save(name)
    assert (read_grayscale(Path(name)) == GRAY_IMAGE).all()


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.webp"])
def test_image_readers_apply_exif_orientation(name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GRAY_IMAGE)).save(name, exif=exif, quality=100)
    assert read_image_size(Path(name)) == (100, 50)
    assert np.abs(read_grayscale(Path(name)).astype(int) - GRAY_IMAGE).mean() < 2
