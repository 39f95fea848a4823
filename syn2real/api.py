"""The commands as typed functions. `cli` derives its options and help from these signatures and docstrings.

Each function imports its implementation when called, so that `import syn2real` and `--help` do not import torch.
"""

import inspect
from collections.abc import Callable, Iterable
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

from pydantic import Field

from syn2real.config import (
    UI_PORT,
    DDIMSteps,
    ExperimentName,
    ExportFormat,
    Fraction,
    ImageCount,
    Overrides,
    Preset,
    SamplerName,
    Seed,
    Settings,
    Split,
)
from syn2real.config_loading import get_stored_network, load_settings, validate_value
from syn2real.errors import InputError
from syn2real.files import PathLike, to_paths

if TYPE_CHECKING:
    from syn2real.models.base import BaseModule
else:
    BaseModule = Any  # lets `help` and `inspect` evaluate the annotation without importing torch

Paths = PathLike | Iterable[PathLike]
DeviceCount = Annotated[int, Field(ge=1, le=64)]
PATH_TYPES = (PathLike, PathLike | None, Paths)


def _validate_options[**Parameters, Result](command: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Convert a command's arguments to their annotated types and check their limits. Paths pass unchanged."""

    @wraps(command)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        bound, hints = inspect.signature(command).bind(*args, **kwargs), get_type_hints(command, include_extras=True)
        for name, value in bound.arguments.items():
            if hints[name] not in PATH_TYPES:
                bound.arguments[name] = validate_value("options", name, hints[name], value)
        return command(*bound.args, **bound.kwargs)

    return call


@_validate_options
def run(
    labelled: Paths = (),
    out: PathLike | None = None,
    seed: Seed | None = None,
    synthetic: int | None = None,
    preset: Preset | None = None,
    config: PathLike | None = None,
    overrides: Overrides | None = None,
    site: Paths = (),
    control: bool | None = None,
    devices: DeviceCount = 1,
) -> Path:
    """Train a detector on synthetic objects and any labelled images, and write a report.

    Repeating the command continues it.

    Args:
        labelled: Labelled directories or zip files, COCO files, a prepared dataset, `simulated`, or `santos`.
            With none, the detector learns rendered objects on the seabed of `site`.
        out: Directory for detector.ckpt, report.html and each stage's files. Required.
        seed: Seed of the weights and of the order of examples. Splits do not depend on it.
        synthetic: Also train the inpainting model, and add this many of its objects. 0 trains the control: the same
            steps with no synthetic objects of any source.
        preset: Initial settings. By default they follow the hardware.
        config: A YAML file of settings.
        overrides: Settings by dotted name.
        site: Unlabelled images, XTF or GeoTIFF files of a new survey, or directories of them, to adapt the detector to.
        control: Whether to also train on real data alone, for comparison in the report.
        devices: Number of GPUs on this machine that share each batch; without a GPU, number of processes.

    Returns:
        The path of the detector's checkpoint.
    """
    if out is None:
        raise InputError("--out: is required")
    network = get_stored_network(Path(out))
    settings = load_settings(preset, config, overrides, network, seed=seed, synthetic=synthetic, control=control)
    from syn2real.commands.run import run_pipeline

    return run_pipeline(to_paths(labelled), to_paths(site), Path(out), settings, devices)


@_validate_options
def study(
    config: PathLike,
    out: PathLike,
    data: Paths = (),
    test: Paths = (),
    preset: Preset | None = None,
    jobs: Annotated[int, Field(ge=1, le=256)] | None = None,
    dry_run: bool = False,
    overrides: Overrides | None = None,
    cluster: PathLike | None = None,
) -> Path:
    """Train and compare the mixes and seeds of a study file.

    Repeating the command runs only the steps that are not complete.

    Args:
        config: A study file.
        out: Directory for report.html, results.csv and the steps.
        data: Real data, instead of the file's `data` and `test`.
        test: Sources assigned entirely to the test split, instead of the file's.
        preset: Initial settings. By default the file's preset, or they follow the hardware.
        jobs: Number of steps that run at once, each in its own process. By default one per GPU, or 16 on a cluster.
        dry_run: Only list the steps, and whether each is complete.
        overrides: Settings by dotted name, applied to every step.
        cluster: A YAML file of submitit's parameters, to run each step as a SLURM job.

    Returns:
        The path of report.html, or `out` after a dry run.
    """
    from syn2real.studies.study import run_study

    return run_study(Path(config), Path(out), to_paths(data), to_paths(test), preset, jobs, dry_run, overrides, cluster)


@_validate_options
def predict(
    inputs: Paths,
    model: PathLike,
    out: PathLike,
    min_score: Fraction | None = None,
    contacts_only: bool = False,
    waterfall: bool | None = None,
    scale: Annotated[float, Field(ge=0.01, le=8)] | None = None,
    object_m: Annotated[float, Field(ge=0.1, le=200)] | None = None,
    crs: str | None = None,
    contacts_per_km2: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None,
) -> Path:
    """Find contacts in images, XTF recordings and GeoTIFF mosaics.

    Args:
        inputs: Files, or directories of them.
        model: A detector's checkpoint or ONNX file, or models:/name@alias.
        out: Directory for contacts.csv, contacts.geojson, review.html, masks and overlay images.
        min_score: The lowest score kept. By default it is chosen on the inputs, from `contacts_per_km2`.
        contacts_only: Omit review.html, masks and overlay images, which is faster.
        waterfall: Whether plain images are two-sided waterfalls. By default this is detected for each image.
        scale: Resize inputs by this factor, instead of the one fitted in training.
        object_m: Size of the median training box in metres, which sets the scale of recordings and mosaics.
        crs: Coordinate system of recordings whose navigation is in metres, such as EPSG:32619.
        contacts_per_km2: Budget of contacts, by default 1200. Scores from 0.5 are always kept, and under 0.1 never.

    Returns:
        The path of contacts.csv.
    """
    from syn2real.commands.predict import predict_files

    return predict_files(
        to_paths(inputs), model, Path(out), min_score, contacts_only, waterfall, scale, object_m, crs, contacts_per_km2
    )


@_validate_options
def prepare(
    sources: Paths,
    out: PathLike,
    preset: Preset | None = None,
    config: PathLike | None = None,
    overrides: Overrides | None = None,
    test: Paths = (),
    resplit: bool = False,
) -> Path:
    """Read labelled images, group those that overlap, and split them.

    Args:
        sources: Labelled directories or zip files, COCO files, `simulated`, or `santos` (downloaded).
        out: Directory for annotations.json and a copy of the images.
        preset: Initial settings.
        config: A YAML file of settings.
        overrides: Settings by dotted name.
        test: Sources assigned entirely to the test split, such as a later survey.
        resplit: Assign new splits even if the sources name their own.

    Returns:
        The directory of the prepared dataset.
    """
    settings = load_settings(preset or "cpu", config, overrides)
    from syn2real.commands.prepare import prepare_dataset

    return prepare_dataset(to_paths(sources), Path(out), settings.dataset, to_paths(test), resplit)


@_validate_options
def train(
    config: PathLike,
    data: Paths = (),
    mix: Paths = (),
    resume: PathLike | None = None,
    out: PathLike | None = None,
    seed: Seed | None = None,
    preset: Preset | None = None,
    overrides: Overrides | None = None,
    init: PathLike | None = None,
    devices: DeviceCount = 1,
) -> Path:
    """Train and register one model from an experiment file.

    Args:
        config: An experiment file, which sets `model` to generator or detector.
        data: A prepared dataset, any sources that `prepare` accepts, or SUIM. By default `simulated`.
        mix: Synthetic datasets from `generate` or `label`, for a detector.
        resume: A checkpoint or models:/name@alias whose training to continue, as a new run. It supplies the settings,
            the data and the mix.
        out: Directory for the results. By default one under runs/, named after the settings.
        seed: Seed of the weights and of the order of examples. Splits do not depend on it.
        preset: Initial settings. By default they follow the hardware.
        overrides: Settings by dotted name.
        init: A checkpoint or models:/name@alias that supplies only the initial weights. The data may differ.
        devices: Number of GPUs on this machine that share each batch; without a GPU, number of processes.

    Returns:
        The path of the checkpoint.
    """
    load_settings_for = partial(load_settings, preset, config, overrides, seed=seed)
    load_settings_for()  # reports an invalid setting before torch is imported
    from syn2real.commands.train import train_model

    return train_model(Path(config), load_settings_for, to_paths(data), to_paths(mix), out, resume, init, devices)


@_validate_options
def generate(
    model: PathLike,
    data: PathLike,
    out: PathLike,
    count: ImageCount = 1000,
    seed: Seed = 0,
    sampler: SamplerName | None = None,
    ddim_steps: DDIMSteps | None = None,
    targets_file: PathLike | None = None,
) -> Path:
    """Generate synthetic images as a COCO dataset.

    The images are labelled, except those of an unconditional generator, which need `label`.

    Args:
        model: A generator's checkpoint, models:/name@alias, `rendered`, or `pasted`.
        data: The prepared dataset, whose training split supplies the seabed. A generator must have been trained on it.
        out: Directory for annotations.json and the images.
        count: Number of images.
        seed: Together with an image's index, this determines the image.
        sampler: By default, the one in the generator's settings.
        ddim_steps: By default, the number in the generator's settings.
        targets_file: For `rendered`, a YAML file of the objects to render, or a mesh. By default six built-in shapes.

    Returns:
        The directory of the synthetic dataset.
    """
    from syn2real.commands.generate import generate_dataset

    return generate_dataset(model, Path(data), Path(out), count, seed, sampler, ddim_steps, targets_file)


@_validate_options
def label(
    samples: PathLike,
    out: PathLike,
    model: PathLike | None = None,
    corrections: PathLike | None = None,
    min_score: Fraction | None = None,
) -> Path:
    """Label a synthetic dataset with a detector, or import corrected labels.

    Args:
        samples: A dataset from `generate` or `label`. It is not modified.
        out: Directory for the labelled copy.
        model: A detector's checkpoint, or models:/name@alias. Its detections become labels, marked model-labelled.
        corrections: A COCO file for the same images, such as a CVAT export. Images that it omits are dropped.
        min_score: The lowest score that becomes a label. By default, the detector's threshold.

    Returns:
        The directory of the labelled copy.
    """
    from syn2real.commands.label import label_dataset

    return label_dataset(Path(samples), Path(out), model, corrections, min_score)


@_validate_options
def export(source: PathLike, out: PathLike, format: ExportFormat | None = None) -> Path:
    """Write labels or predictions as COCO or YOLO, a detector as ONNX, or a diffusion model for diffusers.

    Args:
        source: Any dataset, an output directory of `predict`, a checkpoint, or models:/name@alias.
        out: Directory for coco.zip, yolo.zip, detector.onnx or pipeline/.
        format: By default onnx for a detector, diffusers for a generator, and coco otherwise.

    Returns:
        The path of the exported file.
    """
    from syn2real.commands.export import export_source

    return export_source(source, Path(out), format)


@_validate_options
def evaluate(
    labelled: Paths,
    model: PathLike,
    out: PathLike,
    split: Split | None = None,
    experiment: ExperimentName = Settings.experiment,
    count: ImageCount | None = None,
    sampler: SamplerName | None = None,
    overrides: Overrides | None = None,
) -> dict[str, float]:
    """Evaluate a detector on held-out scenes, or a generator against real chips.

    Args:
        labelled: A prepared dataset; or, for a detector, labelled sources, evaluated whole except for duplicates.
        model: A checkpoint, or models:/name@alias.
        out: Directory for scores.json and figures.
        split: For a detector, the split of a prepared dataset. By default test, or validation if there is no test.
        experiment: The MLflow experiment.
        count: For a generator, the number of samples. By default 200.
        sampler: For a generator. By default, the one in its settings.
        overrides: For a generator, the `quality` settings by dotted name.

    Returns:
        The metrics by name.
    """
    from syn2real.commands.evaluate import evaluate_model

    return evaluate_model(to_paths(labelled), model, Path(out), split, experiment, count, sampler, overrides)


def report(results: PathLike) -> Path:
    """Rewrite report.html for a trained detector.

    Args:
        results: The output directory of `run` or `train`.

    Returns:
        The path of report.html.
    """
    from syn2real.commands.report import rewrite_report

    return rewrite_report(Path(results))


@_validate_options
def ui(port: int = UI_PORT) -> None:
    """Serve the MLflow UI on loopback, to browse runs and models.

    Args:
        port: The port to listen on.
    """
    from syn2real.tracking.store import serve_ui

    serve_ui(port)


def load_model(model: PathLike) -> BaseModule:
    """Load a model that a command trained, with its averaged weights, in evaluation mode, on the GPU if there is one.

    Args:
        model: A checkpoint, models:/name@alias or models:/name/version.
    """
    from syn2real.models.loading import load_module
    from syn2real.tracking.registry import load_checkpoint

    return load_module(load_checkpoint(model, None))
