"""Prediction on the test scenes, from image files to a CSV file of contacts."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from harness import BenchmarkContext, Result, count_flops, measure_median_seconds

import syn2real


def measure_syn2real(context: BenchmarkContext) -> Result:
    model, paths = context.train_model("mask_rcnn").name, _list_test_paths(context)

    def predict_files(paths: list[Path]) -> None:
        with tempfile.TemporaryDirectory() as output_directory:
            syn2real.predict(paths, model, output_directory, contacts_only=True)

    return _measure_per_scene(predict_files, paths, f"{len(paths)} scenes")


def measure_baseline(context: BenchmarkContext) -> Result:
    """Time an untrained YOLO. It detects nothing, so its non-maximum suppression and output cost almost nothing."""
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(Path.cwd())}
    thread_count = torch.get_num_threads()
    from ultralytics import YOLO

    model, paths = YOLO("yolov8n.yaml"), _list_test_paths(context)

    def predict_files(paths: list[Path]) -> None:
        rows = [row for path in paths for row in model.predict(path, imgsz=1024, verbose=False)[0].boxes.data.tolist()]
        Path("yolo.csv").write_text("".join(f"{','.join(map(str, row))}\n" for row in rows))

    predict_files(paths[:1])
    torch.set_num_threads(thread_count)  # ultralytics reduces it, which leaves a core idle
    return _measure_per_scene(predict_files, paths, "YOLOv8n")


def _measure_per_scene(predict_files: Callable[[list[Path]], None], paths: list[Path], details: str) -> Result:
    flop_count = count_flops(lambda: predict_files(paths[:4])) / 4
    return Result(measure_median_seconds(lambda: predict_files(paths), 1, 0) / len(paths), details, flop_count)


def _list_test_paths(context: BenchmarkContext) -> list[Path]:
    return [scene.path for scene in context.load_dataset().get_split("test")]
