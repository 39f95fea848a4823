"""Exported archives meet the requirements of Ultralytics and CVAT, and never pair labels with another image."""

import json
import os
import shutil
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest
import yaml
from labels import BOX, SIZE, YOLO_ROW, create_speckle, get_boxes, read_files, write_files
from PIL import Image

import syn2real
from syn2real.datasets.formats.predictions import write_predictions
from syn2real.datasets.sources import read_sources
from syn2real.errors import InputError
from syn2real.structures.scenes import Instance, Scene

RECTANGLE_ROW = "0 .5 .5 .75 .5 .75 .75 .5 .75"


def read_archive(path):
    shutil.unpack_archive(path, "extracted")
    return read_sources([Path("extracted")])


def test_yolo_export_has_val_key_and_one_kind_of_row():
    original = read_files({"a.png": None, "a.txt": f"{YOLO_ROW}\n{RECTANGLE_ROW}", "b.png": None, "b.txt": YOLO_ROW})
    dataset = read_archive(syn2real.export("source", "out", "yolo"))
    fields = yaml.safe_load(Path("extracted/data.yaml").read_text())
    assert all(Path("extracted", fields[key]).is_dir() for key in ("train", "val"))
    rows = [row for path in Path("extracted/labels").rglob("*.txt") for row in path.read_text().splitlines()]
    assert len(rows) == 3 and all(len(row.split()) > 6 for row in rows)
    assert get_boxes(dataset) == get_boxes(original)
    assert [bool(instance.mask) for scene in dataset.scenes for instance in scene.instances] == [False, True, False]
    assert {scene.named_split for scene in dataset.scenes} == {"train"}


def test_coco_export_gives_box_annotations_a_segmentation_key():
    with ZipFile(syn2real.export(write_files({"a.png": None, "a.txt": YOLO_ROW}), "out")) as archive:
        (annotation,) = json.loads(archive.read("annotations/instances_default.json"))["annotations"]
    assert annotation["segmentation"] == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs arbitrary bytes in file names")
@pytest.mark.parametrize("export_format", ["coco", "yolo"])
def test_export_gives_every_image_a_portable_unique_name(export_format):
    stems = [os.fsdecode(b"\xe9pave"), "%E9pave", "x/images/a", "y/images/a", "b", "B", "n" * 251, "n" * 250]
    files = {f"{stem}.{suffix}": text for stem in stems for suffix, text in (("png", None), ("txt", YOLO_ROW))}
    write_files(files | {"c.pgm": None, "c.txt": YOLO_ROW})
    dataset = read_archive(syn2real.export("source", "out", export_format))
    assert get_boxes(dataset) == [("0", BOX)] * 9
    assert len({str(scene.path).encode().lower() for scene in dataset.scenes}) == 9
    assert {scene.path.suffix for scene in dataset.scenes} == {".png"}
    assert export_format == "coco" or {scene.path.parent for scene in dataset.scenes} == {
        Path("extracted/images/train")
    }


def test_export_rejects_replaced_image_of_prepared_dataset():
    files = {f"{index}.{suffix}": text for index in range(3) for suffix, text in (("png", None), ("txt", YOLO_ROW))}
    directory = syn2real.prepare(write_files(files), "data", "cpu")
    Image.fromarray(create_speckle(99)).save(directory / "images/1.png")
    with pytest.raises(InputError, match=r"1\.png: has changed"):
        syn2real.export(directory, "out")


def test_export_rejects_replaced_image_of_predictions():
    path = write_files({"a.png": None}) / "a.png"
    directory = write_files({".syn2real-predict.json": {}}, "contacts")
    write_predictions(directory, ["mine"], {"a.png": Scene(path, SIZE, [Instance(BOX, "mine")])})
    assert syn2real.export(directory, "before").exists()
    Image.fromarray(create_speckle(99)).save(path)
    os.utime(path, (0, path.stat().st_mtime + 5))
    with pytest.raises(InputError, match=r"a\.png: has changed"):
        syn2real.export(directory, "after")
