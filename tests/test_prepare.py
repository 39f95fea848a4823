"""Split assignment, deduplication, derived masks and downloads in `prepare`."""

import csv
import functools
import hashlib
import http.server
import json
import shutil
import threading
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO

import syn2real
from syn2real.datasets import santos
from syn2real.datasets.deduplication import add_derived_mask
from syn2real.datasets.splits import assign_splits
from syn2real.datasets.storage import open_dataset
from syn2real.errors import InputError
from syn2real.sonar.simulator import simulate_scene
from syn2real.structures.masks import Mask
from syn2real.structures.scenes import Instance, Scene, count_objects


def create_scenes(object_counts):
    """Create one scene per count, each in a separate group."""
    return [
        Scene(Path(), (9, 9), [Instance((0, 0, 1, 1), "a")] * count, digest=str(group), group=group)
        for group, count in enumerate(object_counts)
    ]


@given(
    st.lists(st.integers(0, 130), min_size=3, max_size=40).filter(
        lambda object_counts: np.count_nonzero(object_counts) >= 3
    )
)
def test_assign_splits_gives_every_split_objects_in_any_order(object_counts):
    forward, backward = create_scenes(object_counts), create_scenes(object_counts)
    assign_splits(forward, 0.2, 0.2)
    assign_splits(backward[::-1], 0.2, 0.2)
    assert [scene.split for scene in forward] == [scene.split for scene in backward]
    assert {scene.split for scene in forward if scene.instances} == {"train", "validation", "test"}


def test_assign_splits_balances_objects_despite_one_large_group():
    scenes = create_scenes([130, 40, 36, 32, 17, 13, *[7] * 7, *[0] * 37])
    assign_splits(scenes, 0.2, 0)
    validation = [scene for scene in scenes if scene.split == "validation"]
    assert count_objects(validation) == pytest.approx(0.2 * 317, abs=4)
    assert len(validation) == pytest.approx(10, abs=1)


def test_prepare_groups_duplicates_and_preserves_image_sizes(write_yolo_dataset):
    directory = write_yolo_dataset()
    (directory / "resized").mkdir()
    for index in range(6):
        Image.open(directory / f"{index}.png").resize((288, 120)).save(
            directory / "resized" / f"{index}.jpg", quality=90
        )
        shutil.copy(directory / f"{index}.txt", directory / "resized")
    coco = COCO(syn2real.prepare(directory, "out") / "annotations.json")
    assignments_by_stem = defaultdict(list)
    for image in coco.imgs.values():
        assert Image.open(Path("out") / image["file_name"]).size == (image["width"], image["height"])
        assert image["is_copy"] == (image["width"] == 288)
        assignments_by_stem[Path(image["file_name"]).stem].append((image["group"], image["split"]))
    assert len(assignments_by_stem) == 6
    assert all(first == second for first, second in assignments_by_stem.values())
    assert len({assignments[0] for assignments in assignments_by_stem.values()}) == 6
    assert [entry["mask_source"] for entry in coco.anns.values()] == ["model-labelled"] * 36


def test_prepare_groups_identical_blank_files(write_yolo_dataset):
    directory = write_yolo_dataset()
    for index in range(8):
        Image.new("L", (384, 160)).save(directory / f"blank{index}.png")
    scenes = open_dataset(syn2real.prepare(directory, "out")).scenes
    assert len({(scene.group, scene.split) for scene in scenes if "blank" in scene.path.name}) == 1


def test_prepare_ignores_output_directories_inside_source(write_yolo_dataset):
    directory = write_yolo_dataset()
    assert [len(open_dataset(syn2real.prepare(directory, directory / name)).scenes) for name in "aab"] == [6, 6, 6]


def test_add_derived_mask_has_higher_iou_than_loose_box():
    derived_ious, box_ious = [], []
    for seed in range(10):
        scene = simulate_scene(np.random.default_rng(seed))
        for true_mask in scene.masks:
            x0, y0, x1, y1 = Mask.from_pixels(true_mask).extent
            instance = add_derived_mask(scene.image, Instance((x0 - 3, y0 - 3, x1 + 3, y1 + 3), "a"))
            pixels = instance.mask.to_array((0, 0, 512, 256))
            derived_ious.append((pixels & true_mask).sum() / (pixels | true_mask).sum())
            box_ious.append(true_mask.sum() / ((x1 - x0 + 6) * (y1 - y0 + 6)))
    assert np.mean(derived_ious) > 0.75 > 0.55 > np.mean(box_ious)


def test_open_dataset_reads_format_1_and_rejects_newer_format():
    Image.new("L", (4, 4)).save("a.png")
    image = {"id": 1, "file_name": "a.png", "width": 4, "height": 4, "digest": "", "split": "validation", "group": 3}
    document = {
        "images": [image | {"is_copy": False, "is_waterfall": True, "background": None}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 2, 2]}],
        "categories": [{"id": 1, "name": "mine"}],
        "info": {"syn2real": {"format": 1, "prepared_with": {}, "drew_on": None, "object_px": None}},
    }
    Path("annotations.json").write_text(json.dumps(document))
    (scene,) = open_dataset(Path()).get_split("validation")
    assert (scene.group, scene.is_waterfall, scene.instances[0].box) == (3, True, (1, 1, 3, 3))
    document["info"]["syn2real"]["format"] = 2
    Path("annotations.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match="format 2 is newer"):
        open_dataset(Path())


@pytest.fixture
def archive_server(write_yolo_dataset, tmp_path, monkeypatch):
    """Serve two years' archives on loopback, one with nested directories. Yields the request count for each path."""
    request_counts, archives = Counter(), {}
    for year, subdirectory in (("2015", "2015"), ("2017", "2017/2017")):
        write_yolo_dataset(f"raw{year}/{subdirectory}", 3, first_seed=int(year) * 10)
        archive = Path(shutil.make_archive(tmp_path / "served" / year, "zip", tmp_path / f"raw{year}"))
        archives[year] = archive.name, hashlib.md5(archive.read_bytes()).hexdigest()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            request_counts[self.path] += 1

    server = http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path / "served"))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setattr(santos, "BASE_URL", f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setattr(santos, "ARCHIVES", archives)
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield request_counts
    server.shutdown()
    server.server_close()


def test_fetch_santos_downloads_each_archive_once(archive_server):
    for output_directory in "ab":
        dataset = open_dataset(syn2real.prepare("santos", output_directory))
        assert (len(dataset.scenes), dataset.classes) == (6, ["MILCO", "NOMBO"])
    assert archive_server == {"/2015.zip": 1, "/2017.zip": 1}


def test_fetch_santos_rejects_and_does_not_cache_failed_download(archive_server, run_expecting_error):
    archive_path = Path("served/2017.zip")
    archive_bytes = archive_path.read_bytes()
    archive_path.write_bytes(archive_bytes[:-9])
    assert "MD5" in run_expecting_error("prepare", "santos", "--out", "a")
    archive_path.unlink()
    assert "404" in run_expecting_error("prepare", "santos", "--out", "a")
    archive_path.write_bytes(archive_bytes)
    assert len(open_dataset(syn2real.prepare("santos", "a")).scenes) == 6


def test_prepare_keeps_each_santos_strip_in_one_split(real_data):
    dataset = open_dataset(syn2real.prepare([real_data / "santos" / year for year in ("2015", "2017", "2021")], "out"))
    with (real_data / "santos-scenes.csv").open() as file:
        strip_by_name = {Path(row["image"]).name: row["strip"] for row in csv.DictReader(file)}
    strip_split_pairs = {(strip_by_name[scene.path.name], scene.split) for scene in dataset.scenes}
    assert len(strip_split_pairs) == len(dict(strip_split_pairs)) > 0
    assert [summary["objects"] for summary in dataset.summarize_splits().values()] == pytest.approx([254, 63], abs=8)
