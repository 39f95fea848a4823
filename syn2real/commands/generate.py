"""`syn2real generate`"""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import torch

from syn2real.commands.composited import generate_composites
from syn2real.config import SamplerName, SourceName
from syn2real.console import format_command, print_message, track_progress
from syn2real.datamodules.mixed import MixedDataModule
from syn2real.datasets.images import read_image_size, write_png
from syn2real.datasets.leakage import check_holdout_content_unseen
from syn2real.datasets.loading import open_real_dataset
from syn2real.datasets.splits import check_data_leakage, check_holdout_unseen, get_training_scenes, select_subset
from syn2real.datasets.storage import ANNOTATIONS_FILE, open_synthetic_dataset, save_dataset
from syn2real.errors import InputError
from syn2real.files import PathLike, hash_file, lock_output_directory
from syn2real.models.generation import SampleGenerator, SyntheticSample
from syn2real.models.inpainting import InpaintingDiffusion
from syn2real.models.loading import load_module
from syn2real.structures.scenes import Scene, SceneCollection
from syn2real.synthesis.targets import hash_targets
from syn2real.tracking.registry import load_checkpoint
from syn2real.training.checkpoints import Checkpoint
from syn2real.visualization.images import draw_dataset_preview

PREVIEW_FILE = "preview.png"
DATASET_OUTPUTS = (ANNOTATIONS_FILE, "images", PREVIEW_FILE)


def generate_dataset(
    model: PathLike,
    data: Path,
    output_directory: Path,
    count: int,
    seed: int,
    sampler: SamplerName | None,
    ddim_steps: int | None,
    targets_file: PathLike | None,
) -> Path:
    """Write a synthetic dataset, and return its directory.

    Args:
        model: A generator's checkpoint or registry URI, `rendered` or `pasted`.
        data: The prepared dataset.
        output_directory: Receives the dataset.
        count: Number of images.
        seed: Together with an image's index, this determines the image.
        sampler: By default, the generator's.
        ddim_steps: By default, the generator's.
        targets_file: For `rendered`, the objects to render.
    """
    if targets_file and str(model) != "rendered":
        raise InputError(f"--targets_file: is for --model rendered, not {model}")
    if str(model) in get_args(SourceName):
        if sampler or ddim_steps:
            raise InputError(f"--sampler and --ddim_steps: are for diffusion models, not {model} objects")
        dataset = _open_prepared([data])
        synthetic = _write_composited_dataset(str(model), dataset, output_directory, count, seed, targets_file)
    else:
        checkpoint = load_checkpoint(model, "generator")
        dataset = open_generator_dataset(checkpoint, [data])
        synthetic = write_synthetic_dataset(checkpoint, dataset, output_directory, count, seed, sampler, ddim_steps)
    print_message(f"Dataset: {output_directory / ANNOTATIONS_FILE}\nPreview: {output_directory / PREVIEW_FILE}")
    if synthetic.provenance["labels"] != "none":
        arguments = "--data", data, "--mix", output_directory
        print_message(f"Next: {format_command('syn2real train experiments/mask_rcnn.yaml', *arguments)}")
    elif not dataset.is_optical:
        next_command = format_command(
            "syn2real label", output_directory, "--model", "DETECTOR", "--out", f"{output_directory}-labelled"
        )
        print_message(f"Next: {next_command}")
    return output_directory


def open_generator_dataset(generator: Checkpoint, sources: list[Path]) -> SceneCollection:
    """Return the subset of a prepared dataset that a generator's settings select.

    Args:
        generator: The generator's checkpoint.
        sources: One prepared dataset, or SUIM.
    """
    return select_subset(_open_prepared(sources), generator.settings.dataset)


def write_synthetic_dataset(
    checkpoint: Checkpoint,
    dataset: SceneCollection,
    directory: Path,
    count: int,
    seed: int,
    sampler: SamplerName | None = None,
    ddim_steps: int | None = None,
    site: SceneCollection | None = None,
) -> SceneCollection:
    """Generate a dataset unless the directory already holds it, and return it.

    Args:
        checkpoint: The generator.
        dataset: Real data. The generator must not have been trained on its validation or test scenes.
        directory: Receives the dataset.
        count: Number of images.
        seed: Together with an image's index, this determines the image.
        sampler: By default, the generator's.
        ddim_steps: By default, the generator's.
        site: Backgrounds that an inpainting model uses instead of the training split's seabed.
    """
    metadata, settings = checkpoint.metadata, checkpoint.settings
    check_data_leakage(checkpoint.name, metadata.source_scenes, dataset)
    check_holdout_unseen(checkpoint.name, checkpoint.training_scenes, dataset)
    check_holdout_content_unseen(checkpoint.name, checkpoint.inherited_hashes, dataset)
    if unknown := [name for name in dataset.classes if name not in metadata.classes]:
        raise InputError(f"{checkpoint.name}: was not trained on the class {unknown[0]}")
    sampler, ddim_steps = sampler or settings.generator.sampler, ddim_steps or settings.generator.ddim_steps
    identity = {"generator": checkpoint.id, "dataset": dataset.compute_fingerprint(), "count": count, "seed": seed}
    identity |= {"sampler": sampler, "ddim_steps": ddim_steps} | ({"site": site.compute_fingerprint()} if site else {})
    with lock_output_directory(directory, "generate", identity, [directory / name for name in DATASET_OUTPUTS]):
        if not (directory / ANNOTATIONS_FILE).exists():
            generator = SampleGenerator(load_module(checkpoint), dataset, seed, sampler, ddim_steps, site)
            scenes, speed = _write_samples(generator, directory, count)
            is_inpainted = isinstance(generator.model, InpaintingDiffusion)
            synthetic = SceneCollection(dataset.classes, scenes, directory, source_scenes=get_training_scenes(dataset))
            synthetic.site_scenes = site.site_scenes if site else {}
            synthetic.inherited_hashes = checkpoint.inherited_hashes
            synthetic.object_px = generator.scene_sampler.object_px if is_inpainted else metadata.object_px
            synthetic.provenance = speed | {"labels": "painted" if is_inpainted else "none"}
            synthetic.provenance["working_px"] = settings.dataset.object_px
            synthetic.provenance |= {"inherited": metadata.inherited_scenes} if metadata.inherited_scenes else {}
            finalize_dataset(synthetic)
    return open_synthetic_dataset(directory)


def finalize_dataset(synthetic: SceneCollection) -> None:
    """Write a dataset's preview, and then its annotations, which mark it as complete.

    Args:
        synthetic: A dataset whose images are already written.
    """
    write_png(synthetic.directory / PREVIEW_FILE, draw_dataset_preview(synthetic.scenes))
    save_dataset(synthetic)


def write_sample(directory: Path, index: int, sample: SyntheticSample) -> Scene:
    """Write one image of a synthetic dataset, and return its scene.

    Args:
        directory: The dataset's directory.
        index: Determines the file name.
        sample: The image and its labels.
    """
    path = _get_image_path(directory, index)
    write_png(path, sample.pixels)
    return replace(
        _read_scene(path), instances=sample.instances, background=sample.background, range_span=sample.range_span
    )


def _open_prepared(sources: list[Path]) -> SceneCollection:
    if (dataset := open_real_dataset(sources)) is None:
        raise InputError(f"{sources[0]}: not a prepared dataset; `prepare` writes one, as does `train` in its output")
    return dataset


def _write_composited_dataset(
    source: Any, dataset: SceneCollection, directory: Path, count: int, seed: int, targets_file: PathLike | None
) -> SceneCollection:
    if dataset.is_optical:
        raise InputError(f"{dataset.directory}: {source} objects need sonar images")
    datamodule = MixedDataModule(dataset, sources=[source], targets_file=targets_file)
    identity = {"generator": source, "dataset": dataset.compute_fingerprint(), "count": count, "seed": seed}
    identity["targets"] = hash_targets(datamodule.targets) if targets_file else None
    with lock_output_directory(directory, "generate", identity, [directory / name for name in DATASET_OUTPUTS]):
        if not (directory / ANNOTATIONS_FILE).exists():
            sampler = datamodule.create_composite_sampler(datamodule.fit_input_spec("detection"), seed)
            samples = track_progress(
                generate_composites(sampler, count, seed), "Generating", total=count, unit=" images"
            )
            scenes = [write_sample(directory, index, sample) for index, (sample, _) in enumerate(samples)]
            names = sorted({instance.label for scene in scenes for instance in scene.instances} - set(dataset.classes))
            synthetic = SceneCollection(
                dataset.classes + names, scenes, directory, source_scenes=get_training_scenes(dataset)
            )
            synthetic.object_px, synthetic.provenance = datamodule.object_px, {"labels": source}
            finalize_dataset(synthetic)
    return open_synthetic_dataset(directory)


def _get_image_path(directory: Path, index: int) -> Path:
    return directory / "images" / f"synthetic_{index:06}.png"


def _read_scene(path: Path) -> Scene:
    return Scene(path, read_image_size(path), digest=hash_file(path))


def _write_samples(generator: SampleGenerator, directory: Path, count: int) -> tuple[list[Scene], dict[str, Any]]:
    paths, start = [_get_image_path(directory, index) for index in range(count)], 0
    # DDPM can take hours, so existing images are kept where there are no labels, which exist only in memory.
    if not isinstance(generator.model, InpaintingDiffusion):
        complete_count = max(0, sum(path.exists() for path in paths) - 1)  # the last may be truncated
        start = complete_count - complete_count % generator.batch_size
    scenes, seconds = [_read_scene(path) for path in paths[:start]], 0.0
    with track_progress(None, "Generating", total=count, initial=start, unit=" images") as bar:
        for first_index in range(start, count, generator.batch_size):
            indices, start_time = (
                range(first_index, min(count, first_index + generator.batch_size)),
                time.perf_counter(),
            )
            samples = generator(indices)
            seconds += time.perf_counter() - start_time
            scenes += [write_sample(directory, index, sample) for index, sample in zip(indices, samples, strict=True)]
            bar.update(len(indices))
    is_on_gpu = generator.model.device.type == "cuda"
    device = torch.cuda.get_device_name() if is_on_gpu else f"a CPU, threads: {torch.get_num_threads()}"
    speed = {"seconds_per_image": seconds / (count - start), "batch_size": min(count, generator.batch_size)}
    return scenes, speed | {"device": device}
