"""Evaluating a generator's samples, for training, `evaluate` and studies."""

from pathlib import Path

import numpy as np

from syn2real.commands.detector_evaluation import SCORES_FILE
from syn2real.config import Settings
from syn2real.console import print_message
from syn2real.datamodules.images import ImageArrays
from syn2real.datasets.images import read_grayscale, read_rgb, write_png
from syn2real.files import write_json
from syn2real.metrics.features import FeatureNetwork
from syn2real.metrics.generative import MAX_EVALUATED_IMAGES, GeneratorEvaluator
from syn2real.models.generation import SyntheticSample
from syn2real.structures.boxes import get_box_center, get_image_size
from syn2real.structures.scenes import SceneCollection
from syn2real.tracking.runs import Run
from syn2real.transforms.crops import get_crop_transform
from syn2real.visualization.images import draw_chip_grid

SAMPLES_FILE, NEAREST_FILE, REAL_FILE = "samples.png", "nearest.png", "real.png"
GRID_COLUMNS, GRID_IMAGE_COUNT = 8, 16


def create_evaluator(dataset: SceneCollection, settings: Settings) -> GeneratorEvaluator:
    """Return an evaluator whose reference is a dataset's real chips.

    Args:
        dataset: The real data.
        settings: The feature network, the chip size and the object size.
    """
    network = FeatureNetwork(settings.quality.features, settings.quality.features_file)
    return GeneratorEvaluator(
        ImageArrays.from_scenes(dataset, settings.generator.image_px, settings.dataset.object_px), network
    )


def crop_samples(samples: list[SyntheticSample], image_px: int) -> np.ndarray:
    """Stack samples as square chips. An inpainted image is cropped around its synthetic object.

    Args:
        samples: Samples from any generator.
        image_px: Side of a chip.
    """

    def crop_object(sample: SyntheticSample) -> np.ndarray:
        transform = get_crop_transform(get_image_size(sample.pixels), get_box_center(sample.instances[0].box), image_px)
        return transform.warp_image(sample.pixels, (image_px, image_px))

    return np.array([crop_object(sample) if sample.background else sample.pixels for sample in samples])


def publish_generator_metrics(
    run: Run, evaluator: GeneratorEvaluator, synthetic: SceneCollection, directory: Path
) -> dict[str, float]:
    """Evaluate a synthetic dataset, and write, log, print and return its metrics.

    Args:
        run: Receives the metrics and grids.
        evaluator: Holds the real chips.
        synthetic: The generated dataset.
        directory: Receives scores.json and the grids.
    """
    real, provenance = evaluator.real.train, synthetic.provenance
    read_image, scenes = read_rgb if real.ndim == 4 else read_grayscale, synthetic.scenes[:MAX_EVALUATED_IMAGES]
    samples = crop_samples(
        [SyntheticSample(read_image(scene.path), scene.instances, scene.background) for scene in scenes], real.shape[1]
    )
    metrics = evaluator.compute_metrics(samples) | {key: provenance[key] for key in ("seconds_per_image", "batch_size")}
    write_png(directory / SAMPLES_FILE, draw_chip_grid(samples[:GRID_IMAGE_COUNT], GRID_COLUMNS))
    shown_real = real[:: max(1, len(real) // GRID_IMAGE_COUNT)][:GRID_IMAGE_COUNT]
    write_png(directory / REAL_FILE, draw_chip_grid(shown_real, GRID_COLUMNS))
    pairs = evaluator.find_closest_pairs(samples, GRID_COLUMNS)
    write_png(directory / NEAREST_FILE, draw_chip_grid(np.concatenate(pairs), len(pairs[0])))
    write_json(directory / SCORES_FILE, {"quality": metrics, "made_with": provenance})
    run.log_metrics("quality", metrics)
    run.log_metrics(
        "headline", {name[-3:]: value for name, value in metrics.items() if name.endswith(("/fid", "/kid"))}
    )
    for name in (SAMPLES_FILE, NEAREST_FILE, SCORES_FILE):
        run.log_file(directory / name)
    print_message(_format_summary(metrics, evaluator.network.name, provenance["device"]))
    return metrics


def _format_summary(metrics: dict[str, float], network: str, device: str) -> str:
    parts = [
        f"{name.upper()} {metrics[key]:.3g} in {network} (real against real {metrics[key + '_floor']:.3g})"
        for name in ("fid", "kid")
        if (key := f"{network}/{name}") in metrics
    ]
    if "orr" in metrics:
        parts.append(f"automatic ORR {metrics['orr']:.2f} (real objects {metrics['orr_real']:.2f})")
    parts.append(f"noise {metrics['noise']:.1f} (real {metrics['noise_real']:.1f})")
    return ", ".join([*parts, f"{metrics['seconds_per_image']:.3g} s an image on {device}"])
