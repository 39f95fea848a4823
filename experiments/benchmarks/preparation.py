"""`prepare`, compared with decoding its images once on the same number of threads."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import BenchmarkContext, Result, measure_median_seconds
from PIL import Image


def measure_syn2real(context: BenchmarkContext) -> Result:
    def prepare_dataset() -> None:
        with tempfile.TemporaryDirectory() as output_directory:
            context.prepare_dataset(Path(output_directory))

    return Result(measure_median_seconds(prepare_dataset), f"{len(context.load_dataset().scenes)} images")


def measure_baseline(context: BenchmarkContext) -> Result:
    def decode_image(path: Path) -> None:
        with Image.open(path) as image:
            image.load()

    paths = [scene.path for scene in context.load_dataset().scenes]
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as executor:
        return Result(measure_median_seconds(lambda: list(executor.map(decode_image, paths))), "Pillow")
