"""Labels as annotation tools write them are read correctly, and no file of a source is passed over."""

import csv
import shutil
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from labels import (
    BOX,
    CLASS_NAMES_FILE,
    YOLO_ROW,
    create_coco,
    create_labelme,
    create_mask,
    create_speckle,
    encode_png,
    get_boxes,
    read_files,
    write_files,
)
from PIL import Image

import syn2real
from syn2real.datasets.deduplication import inspect_scenes
from syn2real.datasets.formats.shapes import rotate_box
from syn2real.datasets.formats.yolo_columns import Row, find_box_row_lengths
from syn2real.datasets.inventory import FileStatus, list_input_files
from syn2real.datasets.sources import find_images, read_sources
from syn2real.datasets.storage import open_dataset
from syn2real.errors import InputError
from syn2real.files import lock_output_directory


def create_voc(geometry):
    return f"<annotation><object><name>mine</name>{geometry}</object></annotation>"


def create_cvat(shapes):
    return f'<annotations><image name="a.png" width="96" height="64">{shapes}</image></annotations>'


def create_yolo_files(text):
    return {"a.txt": text, **CLASS_NAMES_FILE}


VOC_BOX = "<bndbox><xmin>20</xmin><ymin>10</ymin><xmax>40</xmax><ymax>26</ymax></bndbox>"
UPRIGHT_VOC_BOX = "<bndbox><xmin>22</xmin><ymin>8</ymin><xmax>38</xmax><ymax>28</ymax></bndbox>"
ROTATION_ATTRIBUTE = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
LABELME_MASK = {"shape_type": "mask", "points": [[20, 10], [39, 25]], "mask": encode_png(np.ones((16, 20), np.uint8))}
EQUIVALENT_LABELS = {
    "coco rotation": {"c.json": create_coco(bbox=[22, 8, 16, 20], attributes={"rotation": 90.0})},
    "coco empty bbox": {"c.json": create_coco(extra_annotations=[{"bbox": [], "segmentation": []}])},
    "coco mixed id types": {"c.json": create_coco(image_id="1", category_id=1.0)},
    "coco repeated annotation": {"c.json": create_coco(extra_annotations=[{"id": 2}])},
    "coco corner mode": {"c.json": create_coco(bbox=list(BOX), bbox_mode=0)},
    "coco and yolo agree": {"c.json": create_coco(), "a.txt": "0 .31 .28 .21 .25"},
    "labelme mask": {"a.json": create_labelme(LABELME_MASK)},
    "labelme reserved labels": {"a.json": create_labelme({}, {"label": "__ignore__"}, {"label": "_background_"})},
    "voc xywh": {"a.xml": create_voc("<bndbox><x>20</x><y>10</y><w>20</w><h>16</h></bndbox>")},
    "voc rotation": {"a.xml": create_voc(UPRIGHT_VOC_BOX + ROTATION_ATTRIBUTE)},
    "voc robndbox": {
        "a.xml": create_voc(f"<robndbox><cx>30</cx><cy>18</cy><w>16</w><h>20</h><angle>{np.pi / 2}</angle></robndbox>")
    },
    "voc namespace": {"a.xml": create_voc(VOC_BOX).replace("<annotation>", '<annotation xmlns="urn:x">')},
    "cvat box": {"annotations.xml": create_cvat('<box label="mine" xtl="20" ytl="10" xbr="40" ybr="26"/>')},
    "cvat ellipse": {
        "annotations.xml": create_cvat('<ellipse label="mine" cx="30" cy="18" rx="8" ry="10" rotation="90"/>')
    },
    "cvat polygon": {"annotations.xml": create_cvat('<polygon label="mine" points="20,10;40,10;30,26"/>')},
    "cvat mask": {
        "annotations.xml": create_cvat('<mask label="mine" rle="20, 320" left="20" top="9" width="20" height="17"/>')
    },
    "jsonl names": {
        "metadata.jsonl": {"file_name": "a.png", "objects": {"bbox": [[20, 10, 20, 16]], "category": ["mine"]}}
    },
    "jsonl indices": {
        "metadata.jsonl": {"file_name": "a.png", "objects": [{"bbox": [20, 10, 20, 16], "categories": 0}]},
        **CLASS_NAMES_FILE,
    },
    "yolo commas": create_yolo_files(YOLO_ROW.replace(" ", ",")),
    "yolo decimal commas": create_yolo_files(YOLO_ROW.replace(" ", ";").replace(".", ",")),
    "yolo comments and header": create_yolo_files(
        f"# by hand\nclass x_center y_center width height\n{YOLO_ROW} # sure"
    ),
    "yolo repeated row": create_yolo_files(f"{YOLO_ROW}\n{YOLO_ROW}"),
    "yolo confidence": create_yolo_files(f"{YOLO_ROW} 0.91"),
    "yolo confidence and id": create_yolo_files(f"{YOLO_ROW} 0.91 7"),
    "yolo visible keypoint": create_yolo_files(f"{YOLO_ROW} 0.3 0.3 1"),
    "yolo declared keypoint": {"a.txt": f"{YOLO_ROW} 0.3 0.3", "data.yaml": "names: [mine]\nkpt_shape: [1, 2]"},
    "yolo triangle": create_yolo_files("0 .208333333 .15625 .416666667 .15625 .3125 .40625"),
    "yolo .txt.txt": {"a.txt.txt": YOLO_ROW, **CLASS_NAMES_FILE},
    "yolo .xml.txt": {"a.xml.txt": YOLO_ROW, **CLASS_NAMES_FILE},
    "yolo yaml of another name": {"a.txt": YOLO_ROW, "wrecks.yaml": "train: .\nnames:\n  0: mine"},
    "yolo numbered names": {"a.txt": YOLO_ROW, "labels.txt": "# classes\n1: rock\n0: mine"},
    "yolo names in sibling directory": {"a.txt": YOLO_ROW, "../Training/obj.names.txt": "mine"},
    "previews": {
        "labels/a.txt": YOLO_ROW,
        "preview/a.png": None,
        "a_viz.jpg": None,
        "logo.png": None,
        **CLASS_NAMES_FILE,
    },
}


@pytest.mark.parametrize("variant", EQUIVALENT_LABELS)
def test_read_sources_reads_one_object_from_every_variant(variant):
    dataset = read_files({"a.png": None} | EQUIVALENT_LABELS[variant])
    assert (len(dataset.scenes), get_boxes(dataset)) == (1, [("mine", BOX)])
    if "mask" in variant:
        assert dataset.scenes[0].instances[0].mask.values.sum() == 320


def test_read_sources_reads_pbm_image():
    assert get_boxes(read_files({"a.pbm": create_speckle(0) > 99, **create_yolo_files(YOLO_ROW)})) == [("mine", BOX)]


def test_read_sources_extracts_image_embedded_in_labelme_file():
    dataset = read_files({"val/a.json": create_labelme(imageData=encode_png(create_speckle(0)))})
    assert (get_boxes(dataset), dataset.scenes[0].named_split) == ([("mine", BOX)], "validation")


def test_read_sources_ignores_names_file_of_sibling_dataset():
    write_files({"b.png": None, **CLASS_NAMES_FILE}, "other")
    Path("other.yaml").write_text("train: other\nnames: [mine]")
    assert read_files({"a.png": None, "a.txt": YOLO_ROW}).classes == ["0"]


def test_read_sources_normalizes_class_names():
    names = ["épave 1", "e\N{COMBINING ACUTE ACCENT}pave\n1", "\N{ZERO WIDTH SPACE}épave\N{NO-BREAK SPACE}1"]
    shapes = [{"label": name, "points": [[index, 1], [30, 30]]} for index, name in enumerate(names)]
    assert read_files({"a.png": None, "a.json": create_labelme(*shapes)}).classes == ["épave 1"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (create_yolo_files(f"{YOLO_ROW} 0.91 1"), r"a\.txt, line 1: its 6 numbers could be"),
        (create_yolo_files(f"{YOLO_ROW} 0.3 0.3"), r"a\.txt, line 1: its 6 numbers could be"),
        (create_yolo_files(f"{YOLO_ROW} 0.25 0.2 0.4 0.35"), r"a\.txt, line 1: its 8 numbers could be"),
        (create_yolo_files(f"{YOLO_ROW} 0.6 0.5"), r"a\.txt, line 1: its 6 numbers could be"),
        (create_yolo_files(f"{YOLO_ROW} 45"), r"a\.txt, line 1: .*found 5 numbers"),
        (create_yolo_files(YOLO_ROW.encode("utf-16-le")), r"a\.txt: not UTF-8"),
        ({"c.json": create_coco(bbox=[0.2, 0.1, 0.2, 0.2])}, "not fractions"),
        ({"c.json": create_coco(bbox=[20, 10, 20, 16, 45])}, "is not x, y, width, height"),
        ({"c.json": '{"images": [], "annotations": [1], "annotations": []}'}, "key annotations is repeated"),
        ({"a.xml": create_voc(VOC_BOX), "a.txt": ""}, r"conflicting labels in .*a\.xml and .*a\.txt"),
        ({"a.txt": YOLO_ROW, "labels/a.txt": "0 .7 .7 .1 .1"}, "conflicting labels"),
        ({"c.json": create_coco(name="rock"), **create_yolo_files(YOLO_ROW)}, "conflicting labels"),
        ({"a.txt": "", "masks/a.png": create_mask()}, "conflicting labels"),
        ({"a.txt": "", "a.csv": "xmin,ymin,xmax,ymax\n1,1,9,9"}, r"a\.csv: not a supported label format"),
        ({"../Annotations/a.xml": create_voc(VOC_BOX)}, r"a\.xml may hold them"),
        ({"v.xml": '<annotations><track label="mine"/></annotations>'}, "CVAT for images"),
    ],
)
def test_read_sources_rejects_ambiguous_or_conflicting_labels(files, cause):
    with pytest.raises(InputError, match=cause):
        read_files({"a.png": None} | files)


PARTLY_LABELLED = {"images/a.png": None, "labels/a.txt": YOLO_ROW, "images/b.png": None, **CLASS_NAMES_FILE}
UNREAD_LABELS = {
    "labels/b (1).txt": YOLO_ROW,
    "labels/b.txt.bak": YOLO_ROW,
    "labels/b.npy": b"\x93NUMPY",
    "labels/c.xml": create_voc(VOC_BOX),
    "masks/task-1-annotation-1.png": create_mask(),
    "masks/second/m.jpg": create_mask(),
    "targets/b.png": create_mask(),
    "_annotations.csv": "filename,class,xmin,ymin,xmax,ymax\nb.png,mine,20,10,40,26",
    "rows.txt": "images/b.png 20,10,40,26,0".encode("utf-16"),
    "via.json": {"b.png": {"regions": [{"shape_attributes": {"x": 1}}]}},
}


@pytest.mark.parametrize("name", UNREAD_LABELS)
def test_unread_labels_stop_unlabelled_image_from_training_as_seabed(name):
    with pytest.raises(InputError) as error:
        read_files(PARTLY_LABELLED | {name: UNREAD_LABELS[name]})
    assert str(error.value).startswith(f"source/{name}: ") and "no labels for source/images/b.png;" in str(error.value)
    Path("source/images/b.png").unlink()
    dataset = read_sources([Path("source")])
    assert len(dataset.scenes) == 1 and any(name in warning for warning in dataset.warnings)


def test_harmless_files_do_not_stop_reading():
    harmless = {
        "README.txt": "0 0.5 0.5 0.1 0.1 is one row, épave".encode("cp1252"),
        "LICENSE": "CC BY 4.0",
        "Thumbs.db": b"\xd0\xcf",
        "notes.txt": "Annotations are polygons. Survey of 5 June 2024, lines 1 to 9.",
        "navigation.txt": "1715000000 48.44 -68.82 3.2",
        "positions.csv": "image,latitude,longitude,depth,heading\nb.png,48.4,68.8,3,90",
        "info.json": {"annotations": 120, "description": "bbox labels"},
        "tsconfig.json": "{ // not strict JSON\n}",
        "environment.yaml": "{{ template }}: [",
        "images/b.png.aux.xml": "<PAMDataset/>",
        "labels/deleted.txt": "",
        "download.zip": b"PK",
    }
    dataset = read_files(PARTLY_LABELLED | harmless)
    assert [len(scene.instances) for scene in dataset.scenes] == [1, 0]


def test_image_with_only_skipped_labels_is_not_seabed():
    point = create_labelme({"shape_type": "point", "points": [[5, 5]]})
    dataset = read_files({"a.png": None, "a.json": create_labelme(), "b.png": None, "b.json": point})
    assert [scene.path.name for scene in dataset.scenes] == ["a.png"]
    assert any("b.png: skipped" in warning for warning in dataset.warnings)


def test_prepare_writes_status_of_every_file():
    files = {f"{index}.{suffix}": text for index in range(3) for suffix, text in (("png", None), ("txt", YOLO_ROW))}
    expected = dict.fromkeys(files, "used") | {"README.md": "ignored", "line.sdf": "not understood"}
    write_files(files | {"README.md": "Survey", "line.sdf": b"\xff\xff"})
    with (
        syn2real.prepare(shutil.make_archive("task", "zip", "source"), "out", "cpu") / "summary/files.csv"
    ).open() as file:
        statuses = {row["file"].rpartition("task.zip/")[2]: row["status"] for row in csv.DictReader(file)}
    assert statuses == expected


@pytest.mark.parametrize("is_refused", [False, True])
def test_former_output_directory_remains_part_of_its_parent(is_refused):
    directory = write_files({"day1/a.png": None, "day2/b.png": None}) / "day2"
    try:
        with lock_output_directory(directory, "prepare", {}, [directory / "images"]):
            if is_refused:
                raise InputError("refused")
    except InputError:
        pass
    write_files({"day2/images/c.png": None})
    assert [path.name for path in find_images([Path("source")])] == ["a.png", "b.png", "c.png"][: 2 + is_refused]
    ignored = {file.path for file in list_input_files([Path("source")]) if file.status is FileStatus.IGNORED}
    assert (directory / "images" in ignored) != is_refused


SECOND_ROW = "0 .75 .7 .1 .1"


def test_duplicate_gains_objects_that_only_its_copy_has():
    image = create_speckle(0, (256, 256))
    files = {"small.png": image, "small.txt": f"0 .25 .2 .1 .1\n{SECOND_ROW}", "large.txt": "0 .75 .2 .1 .1"}
    dataset = read_files(files | {"large.png": cv2.resize(image[:, ::-1], (400, 400))})
    (warning,) = inspect_scenes(dataset.scenes, False)
    (scene,) = dataset.get_split("train")
    assert [instance.box for instance in scene.instances] == [
        (280, 60, 320, 100),
        pytest.approx((80, 260, 120, 300), abs=0.01),
    ]
    assert "small.png" in warning and "large.png" in warning


def test_duplicate_with_different_pixels_at_its_object_is_kept():
    image = create_speckle(0, (256, 256))
    edited = image.copy()
    edited[166:192, 179:205] = create_speckle(1, (26, 26))
    dataset = read_files({"a.png": image, "a.txt": YOLO_ROW, "b.png": edited, "b.txt": f"{YOLO_ROW}\n{SECOND_ROW}"})
    dataset.scenes[0].digest = "z"  # the scene with fewer objects is preferred
    inspect_scenes(dataset.scenes, False)
    assert [len(scene.instances) for scene in dataset.get_split("train")] == [1, 2]


def test_prepare_groups_roboflow_variants():
    stems = [f"tile{index // 2}_png.rf.{index:032x}" for index in range(10)]
    write_files({f"{stem}.{suffix}": text for stem in stems for suffix, text in (("png", None), ("txt", YOLO_ROW))})
    scenes = open_dataset(syn2real.prepare("source", "out", "cpu")).scenes
    assert len({(scene.path.name[:5], scene.group, scene.split) for scene in scenes}) == 5
    assert len({scene.group for scene in scenes}) == 5


@given(st.floats(-720, 720), st.integers(1, 50), st.integers(1, 50))
def test_rotate_box_matches_opencv(degrees, width, height):
    corners = cv2.boxPoints(((100, 80), (2 * width, 2 * height), degrees))
    box = rotate_box((100 - width, 80 - height, 100 + width, 80 + height), degrees)
    assert box == pytest.approx((*corners.min(axis=0), *corners.max(axis=0)), abs=0.01)


@given(st.floats(0.2, 0.8), st.floats(0.2, 0.8), st.floats(0.02, 0.15), st.integers(4, 12), st.floats(0, 6))
def test_regular_polygon_is_never_read_as_box(x, y, radius, vertex_count, phase):
    angles = phase + np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
    values = np.c_[x + radius * np.cos(angles), y + radius * np.sin(angles)].ravel().tolist()
    assert find_box_row_lengths([Row("a.txt", 0, values)], 0) == {4}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(st.sampled_from([" ", "\t", ",", ", ", ";", "  "]), st.sampled_from(["", "\n", "\r\n", " \n\n"]), st.booleans())
def test_yolo_separators_do_not_change_box(separator, ending, has_confidence):
    text = separator.join(YOLO_ROW.split() + ["0.5"] * has_confidence) + ending
    directory = write_files({"a.png": None, **create_yolo_files(text)}, tempfile.mkdtemp(dir="."))
    assert get_boxes(read_sources([directory])) == [("mine", BOX)]


@pytest.mark.parametrize("name", ["a.tif", "a.gif"])
def test_labelled_image_with_several_pages_is_refused(name, run_expecting_error):
    directory = write_files({"a.txt": YOLO_ROW, **CLASS_NAMES_FILE})
    first_page, second_page = (Image.fromarray(create_speckle(seed)) for seed in range(2))
    first_page.save(directory / name, save_all=True, append_images=[second_page])
    assert f"{name}: has 2 pages" in run_expecting_error("prepare", directory, "--out", "out")


def test_labelled_tiff_with_overview_is_read():
    directory = write_files({"a.txt": YOLO_ROW, **CLASS_NAMES_FILE})
    with tifffile.TiffWriter(directory / "a.tif") as writer:
        writer.write(create_speckle(0))
        writer.write(create_speckle(0)[::2, ::2], subfiletype=tifffile.FILETYPE.REDUCEDIMAGE)
    assert [len(scene.instances) for scene in read_sources([directory]).scenes] == [1]
