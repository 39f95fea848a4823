"""Label formats, directory layouts and image encodings that users' datasets contain, and export round trips."""

import json
import shutil
import unicodedata
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from matplotlib import colormaps
from PIL import Image

import syn2real
from syn2real.datasets import images
from syn2real.datasets.formats.split_names import parse_split_name
from syn2real.datasets.images import read_grayscale, read_image_size
from syn2real.datasets.sources import read_sources
from syn2real.datasets.storage import open_dataset
from syn2real.errors import InputError
from syn2real.structures.masks import Mask

GRAY_IMAGE = np.random.default_rng(0).integers(0, 256, (50, 100), np.uint8)
BOX, SECOND_BOX = (40, 15, 60, 35), (5, 5, 17, 13)


def write_and_read_source(files):
    """Write `files` (path -> text, JSON, pixels, or None for GRAY_IMAGE) under d, and read it as a source."""
    for name, content in files.items():
        (path := Path("d", name)).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str | dict):
            path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        else:
            Image.fromarray(GRAY_IMAGE if content is None else content).save(path)
    return read_sources([Path("d")])


def get_labeled_boxes(dataset):
    return sorted(
        (instance.label, tuple(map(round, instance.box))) for scene in dataset.scenes for instance in scene.instances
    )


def create_labelme_document(*shapes, **fields):
    """Each shape is (shape_type, points), followed by any (key, value) overrides."""
    shapes = [
        {"label": "miné", "shape_type": shape_type, "points": points, **dict(overrides)}
        for shape_type, points, *overrides in shapes
    ]
    return {"shapes": shapes, "imagePath": "..\\old\\a.png", "imageWidth": 100, "imageHeight": 50, **fields}


def create_voc_xml(corners=BOX, width=100, name="a.png"):
    box = "".join(
        f"<{tag}>{value}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=False)
    )
    part = "<part><name>lid</name><bndbox><xmin>1</xmin></bndbox></part>"
    size = f"<size><width>{width}</width><height>50</height></size>"
    entry = f"<object>{part}<name> miné </name><bndbox>{box}</bndbox></object>"
    return f"<annotation><filename>{name}</filename>{size}{entry}</annotation>"


def create_coco_document(name, **fields):
    entry = {"image_id": 1, "category_id": 1, "bbox": [40, 15, 20, 20], **fields}
    return {"images": [{"id": 1, "file_name": name}], "annotations": [entry], "categories": [{"id": 1, "name": "miné"}]}


def create_mask(value, second_value=None, background=0, dtype=np.uint8):
    """Fill BOX with `value` and, if given, SECOND_BOX with `second_value`."""
    pixels = np.full((50, 100, *np.shape(value)), background, dtype)
    pixels[15:35, 40:60] = value
    if second_value is not None:
        pixels[5:13, 5:17] = second_value
    return pixels


CLASS_NAME_FILE, YOLO_ROW = {"classes.txt": "\ufeffminé\r\n"}, "0 .5 .5 .2 .4"
EQUIVALENT_LAYOUTS = {
    "labelme corners": {"a.png": None, "a.json": create_labelme_document(("rectangle", [[60, 15], [40, 35]]))},
    "labelme four corners": {
        "a.png": None,
        "a.json": create_labelme_document(("rectangle", [[40, 15], [60, 15], [60, 35], [40, 35]])),
    },
    "labelme circle": {
        "i/a.PNG": None,
        "json/a.json": create_labelme_document(("circle", [[50, 25], [44, 33]]), ("point", [[1, 1]])),
    },
    "labelme renamed": {"a.png": None, "b.json": create_labelme_document((None, [[40, 15], [60, 20], [50, 35]]))},
    "labelme grouped shapes": {
        "a.png": None,
        "a.json": create_labelme_document(
            *(("rectangle", corners, ("group_id", 1)) for corners in ([[40, 15], [45, 20]], [[50, 25], [60, 35]]))
        ),
    },
    "voc": {
        "JPEGImages/a.jpg": None,
        "Annotations/a.xml": "\ufeff" + create_voc_xml(),
        "SegmentationClass/a.png": create_mask(1),
    },
    "voc sibling": {
        "é b/a b.png": None,
        "é b/a b.xml": create_voc_xml((60.0, 35, 40, 15), 0),
        "é b/a b.png.aux.xml": "<PAM/>",
    },
    "yolo directories": {"Images/t/a.png": None, "Labels/t/a.TXT": YOLO_ROW, **CLASS_NAME_FILE},
    "yolo one level": {"a.png": None, "labels/a.txt": YOLO_ROW, **CLASS_NAME_FILE},
    "yolo accents": {unicodedata.normalize("NFD", "é.png"): None, "é.txt": YOLO_ROW, **CLASS_NAME_FILE},
    "yolo in labels": {"labels/a.png": None, "labels/a.txt": YOLO_ROW, **CLASS_NAME_FILE},
    "coco windows": {
        "x/y/a.png": None,
        "z/a.png": GRAY_IMAGE.T,
        "c.json": create_coco_document("C:\\Users\\me\\Y\\A.PNG"),
    },
    "coco empty polygon": {"a.png": None, "c.json": create_coco_document("a.png", segmentation=[[]])},
    "coco multiple polygons": {
        "a.png": None,
        "c.json": create_coco_document(
            "a.png", bbox=[], segmentation=[[40, 15, 45, 15, 45, 20, 40, 20], [50, 25, 60, 25, 60, 35, 50, 35]]
        ),
    },
    "mask of ones": {"images/a.jpg": None, "masks/a.png": create_mask(1), **CLASS_NAME_FILE},
    "mask bitmap": {"images/a.jpg": None, "masks/a.bmp": create_mask(255), **CLASS_NAME_FILE},
    "mask sibling": {"a.png": None, "a_mask.png": create_mask(255), **CLASS_NAME_FILE},
    "mask inverted": {"a.png": None, "gt/a.png": create_mask(0, background=255), **CLASS_NAME_FILE},
    "mask compressed": {"Images/a.png": None, "Masks/a.jpg": create_mask((255, 0, 0)), **CLASS_NAME_FILE},
    "mask blurred": {
        "images/a.png": None,
        "masks/a.png": cv2.GaussianBlur(create_mask(255), (3, 3), 0),
        **CLASS_NAME_FILE,
    },
    "mask 16-bit": {"images/a.png": None, "masks/a.png": create_mask(65535, dtype=np.uint16), **CLASS_NAME_FILE},
    "mask cvat labelmap": {
        "JPEGImages/a.png": None,
        "SegmentationClass/a.png": create_mask((250, 50, 83)),
        "SegmentationObject/a.png": create_mask((128, 0, 0)),
        "labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\nminé:250,50,83::\n",
    },
}


@pytest.mark.parametrize("layout", EQUIVALENT_LAYOUTS)
def test_read_sources_reads_same_object_from_every_layout(layout):
    dataset = write_and_read_source(EQUIVALENT_LAYOUTS[layout])
    assert (len(dataset.scenes), get_labeled_boxes(dataset)) == (1, [("miné", BOX)])


@pytest.mark.parametrize(
    ("pixels", "names", "labels"),
    [
        (create_mask(2, 1), "", ["2", "1"]),
        (create_mask(2, 1), "rock\nmine", ["mine", "rock"]),
        (create_mask(2, 1), "_background_\nrock\nmine", ["mine", "rock"]),
        (create_mask(100, 50), "", ["#646464", "#323232"]),
        (create_mask((0, 128, 0), (128, 0, 0)), "background\nrock\nmine", ["mine", "rock"]),
        (cv2.GaussianBlur(create_mask(255, 128), (3, 3), 0), "", ["#ffffff", "#808080"]),
    ],
)
def test_mask_reader_maps_values_to_classes(pixels, names, labels):
    dataset = write_and_read_source({"images/a.png": None, "masks/a.png": pixels, "classes.txt": names})
    assert get_labeled_boxes(dataset) == sorted(zip(labels, (BOX, SECOND_BOX), strict=True))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (
            {"a.json": create_labelme_document(("polygon", [[1, 1], [9, 9]]))},
            r"a\.json, shape 1: cannot read a polygon of 2 points",
        ),
        ({"a.json": create_labelme_document(imageWidth=640)}, r"a\.json: a\.png is 100 x 50, not 640 x 50"),
        ({"a.json": create_labelme_document(("circle", [[1, 1], [1e999, 9]]))}, r"a\.json, shape 1: .*finite"),
        (
            {"a.json": create_labelme_document(("circle", [[1, 1], [4, 9]], ("label", "\ud800")))},
            r"a\.json, shape 1: .*surrogate",
        ),
        ({"a.json": "[" * 100_000}, r"a\.json: not valid JSON"),
        ({"a.xml": create_voc_xml(width=640)}, r"a\.xml: a\.png is 100 x 50, not 640"),
        ({"a.xml": create_voc_xml((1, 2, 3))}, r"a\.xml, object 1: 'bndbox/ymax' is missing"),
        ({"a.xml": create_voc_xml((400, 2, 500, 9))}, r"a\.xml, object 1: .*outside"),
        ({"a.xml": create_voc_xml()[:-5]}, r"a\.xml: not valid XML: .*line 1"),
        ({"masks/a.png": create_mask(1)[:40]}, r"masks.a\.png: the mask is 100 x 40, but a\.png is 100 x 50"),
        ({"masks/a.png": GRAY_IMAGE}, r"masks.a\.png: .*not a mask"),
        ({"masks/a.png": create_mask(3, 1), "classes.txt": "a\nb"}, "masks: mask value 3 is not among the 2"),
        ({"x/b.png": None, "y/b.png": None, "labels/b.txt": YOLO_ROW}, r"b\.txt: could belong to"),
        ({"old/a.txt": YOLO_ROW, "new/a.txt": ""}, r"a\.png: has conflicting labels"),
        (
            {"x/b.png": None, "y/b.png": None, "c.json": create_coco_document("b.png")},
            r"c\.json, image 1: b\.png could be",
        ),
    ],
)
def test_read_sources_reports_invalid_or_ambiguous_labels(files, cause):
    with pytest.raises(InputError, match=cause):
        write_and_read_source({"a.png": None} | files)


def test_read_sources_pairs_equal_stems_by_directory():
    files = {
        "x/a.png": None,
        "x/a.xml": create_voc_xml(SECOND_BOX),
        "y/a.png": GRAY_IMAGE[::-1],
        "y/a.txt": YOLO_ROW,
        "z/a.png": GRAY_IMAGE.T,
        **CLASS_NAME_FILE,
    }
    count_by_directory = {scene.path.parent.name: len(scene.instances) for scene in write_and_read_source(files).scenes}
    assert count_by_directory == {"x": 1, "y": 1, "z": 0}


@pytest.mark.parametrize(
    "pixels",
    [
        GRAY_IMAGE / 255,
        np.dstack([GRAY_IMAGE.astype(np.uint16) * 257] * 3),
        np.where(GRAY_IMAGE, GRAY_IMAGE * 0.02, np.nan).astype(np.float32),
    ],
)
def test_read_grayscale_normalizes_high_bit_depth_tiffs(pixels):
    tifffile.imwrite("a.tif", pixels)
    assert read_image_size(Path("a.tif")) == (100, 50) and (read_grayscale(Path("a.tif")) == GRAY_IMAGE).all()


def test_read_grayscale_preserves_brightness_and_orientation_of_16_bit_images():
    cv2.imwrite("a.png", np.dstack([np.rint(GRAY_IMAGE // 3 * (4095 / 255)).astype(np.uint16)] * 3))
    assert (read_grayscale(Path("a.png")) == GRAY_IMAGE // 3).all()
    exif = Image.Exif()
    exif[0x0112] = 6
    for name in ("b.png", "b.tif"):
        Image.fromarray(np.rot90(GRAY_IMAGE).astype(np.uint16) * 257).save(name, exif=exif)
        assert read_image_size(Path(name)) == (100, 50) and (read_grayscale(Path(name)) == GRAY_IMAGE).all()


@pytest.mark.parametrize("colormap_name", ["jet", "turbo", "viridis"])
def test_read_grayscale_inverts_colormap(colormap_name):
    Image.fromarray(colormaps[colormap_name](GRAY_IMAGE, bytes=True)).save("a.png")
    assert np.abs(read_grayscale(Path("a.png")).astype(int) - GRAY_IMAGE).mean() < 1.5


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_read_image_size_rejects_image_over_pixel_limit(name, monkeypatch):
    Image.fromarray(GRAY_IMAGE).save(name)
    monkeypatch.setattr(images, "MAX_PIXELS", 4999)
    with pytest.raises(InputError, match="100 x 50 is over the limit of 4,999"):
        read_image_size(Path(name))


def test_prepare_summary_reports_skipped_and_clipped_labels(write_yolo_dataset, capsys):
    directory = write_yolo_dataset(count=8)
    (directory / "0.txt").unlink()
    (directory / "1.txt").write_text("")
    (directory / "2.txt").write_text("0 .98 .5 .1 .1\n0 .5 .5 0 .1")
    (directory / "line.sdf").write_bytes(b"\xff")
    shutil.copy(directory / "3.png", directory / "copy.png")
    syn2real.prepare(shutil.make_archive("task", "zip", directory), "out")
    summary, stdout = Path("out/summary/summary.txt").read_text(), capsys.readouterr().out
    for line in (
        "9 images (1 copies, 9 waterfalls): 9 of 384 x 160",
        "1 are labelled empty, and 2 have no label file",
        "task.zip/2.txt, line 1: clipped a box",
        "task.zip/2.txt, line 2: skipped an object with no area",
        "task.zip/line.sdf: skipped",
    ):
        assert line in summary and line in stdout
    assert read_image_size(Path("out/summary/contact_sheet.png"))[0] > 1000


def read_splits(directory):
    return {scene.path.stem: scene.split for scene in open_dataset(Path(directory)).scenes}


@pytest.mark.parametrize("layout", ["directories", "lists", "yaml"])
def test_prepare_keeps_named_splits_and_moves_leaking_scene(write_yolo_dataset, layout):
    directory = write_yolo_dataset()
    for suffix in ("png", "txt"):
        shutil.copy(directory / f"0.{suffix}", directory / f"leak.{suffix}")
    stems = {"train": ["0", "1"], "valid": ["2", "3", "4", "leak"], "test": ["5"]}
    for (split, split_stems), subdirectory in zip(
        stems.items(), stems if layout == "directories" else "abc", strict=True
    ):
        (directory / subdirectory).mkdir()
        for path in [path for stem in split_stems for path in directory.glob(f"{stem}.*")]:
            path.rename(directory / subdirectory / path.name)
        if layout == "lists":
            (directory / f"{split}.txt").write_text(
                "".join(f"C:\\data\\{subdirectory}\\{stem}.png\r\n" for stem in split_stems)
            )
    if layout == "yaml":
        (directory / "data.yaml").write_text("train: ../a\nval: [b]\ntest: ./c/")
    expected = dict.fromkeys(["0", "1", "leak"], "train") | dict.fromkeys("234", "validation") | {"5": "test"}
    assert read_splits(syn2real.prepare(directory, "kept")) == expected
    assert "leak.png: moved from validation to train" in Path("kept/summary/summary.txt").read_text()
    assert "test" not in read_splits(syn2real.prepare(directory, "resplit", resplit=True)).values()


def test_parse_split_name_rejects_partial_matches():
    names = ("train2017", "instances_val", "obj_Test_data")
    assert [parse_split_name(name) for name in names] == ["train", "validation", "test"]
    assert not any(map(parse_split_name, ("harbour test", "trainval", "valley", "testbed", "default")))


@given(arrays(bool, (7, 9)).filter(np.any), st.integers(0, 91), st.integers(0, 43))
def test_to_polygon_round_trips_exactly(pixels, x, y):
    original = Mask.from_pixels(pixels, x, y)
    restored = Mask.from_polygons([original.to_polygon((100, 50))], (100, 50))
    assert restored.extent == original.extent and (restored.values == original.values).all()


@pytest.mark.parametrize("export_format", ["coco", "yolo"])
@pytest.mark.parametrize("source", ["simulated", "labelled"])
def test_export_round_trips_classes_and_fingerprint(write_yolo_dataset, export_format, source):
    if source == "labelled":  # these names must be quoted in data.yaml
        (write_yolo_dataset() / "classes.txt").write_text("no\nminé: 1", encoding="utf-8")
    original = open_dataset(
        syn2real.prepare(source, "first", overrides={"dataset": {"simulated_scenes": 8, "test": 0.2}})
    )
    reimported = open_dataset(syn2real.prepare(syn2real.export("first", "exported", export_format), "reimported"))
    assert (reimported.classes, reimported.compute_fingerprint()) == (original.classes, original.compute_fingerprint())


def test_export_marks_predicted_masks_as_derived(smoke_run_directory, write_yolo_dataset, tmp_path):
    output_directory = tmp_path / "predictions"
    syn2real.predict(write_yolo_dataset(count=1), smoke_run_directory / "detector.ckpt", output_directory, 0.01)
    results = json.loads((output_directory / "masks.json").read_text())
    assert results
    expected_corners = [pytest.approx(result["bbox"][:2], abs=0.01) for result in results]
    for export_format in ("coco", "yolo"):  # a loop, so that both formats share one prediction
        archive_path = syn2real.export(output_directory, tmp_path / export_format, export_format)
        shutil.unpack_archive(archive_path, tmp_path / f"extracted-{export_format}")
        (scene,) = read_sources([tmp_path / f"extracted-{export_format}"]).scenes
        assert [instance.box[:2] for instance in scene.instances] == expected_corners, export_format
        assert all(instance.mask_is_derived or not instance.mask for instance in scene.instances), export_format


def test_read_sources_strips_whitespace_from_class_names():
    boxes = [("rectangle", [BOX[:2], BOX[2:]], ("label", name)) for name in ("mine", "mine ", "\N{NBSP}mine")]
    assert write_and_read_source({"a.png": None, "a.json": create_labelme_document(*boxes)}).classes == ["mine"]


def test_open_dataset_preserves_class_names_verbatim():
    path = syn2real.prepare("simulated", "data", "smoke") / "annotations.json"
    path.write_text(path.read_text().replace('"cone"', '"cone "'))
    assert open_dataset(path).classes == ["cone ", "cylinder"]


def test_prepare_escapes_class_names_that_stdout_cannot_encode(write_yolo_dataset, monkeypatch):
    (write_yolo_dataset() / "classes.txt").write_text("bóia\n機雷", encoding="utf-8")
    with Path("log").open("w", encoding="cp1252") as log, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", log)
        dataset_directory = syn2real.prepare("labelled", "data")
    assert open_dataset(dataset_directory).classes == ["bóia", "機雷"]
    assert all(name in Path("log").read_text("cp1252") for name in ("bóia", r"\u6a5f\u96f7"))
