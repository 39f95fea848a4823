"""`syn2real evaluate`"""

from dataclasses import replace
from pathlib import Path

from syn2real.commands.detector_evaluation import (
    OVERLAYS_FILE,
    PD_CURVE_FILE,
    SCORES_FILE,
    add_false_alarms_per_km2,
    draw_overlay_grid,
    predict_scenes,
    publish_detector_metrics,
    save_figures,
)
from syn2real.commands.generate import open_generator_dataset, write_synthetic_dataset
from syn2real.commands.generator_evaluation import (
    NEAREST_FILE,
    REAL_FILE,
    SAMPLES_FILE,
    create_evaluator,
    publish_generator_metrics,
)
from syn2real.config import DatasetSettings, Overrides, SamplerName, Settings, Split
from syn2real.config_loading import load_settings
from syn2real.console import print_message, print_warnings
from syn2real.datasets.archives import ArchiveExtractor, extract_archives
from syn2real.datasets.deduplication import inspect_scenes
from syn2real.datasets.formats.parsing import normalize_class_name
from syn2real.datasets.leakage import check_content_unseen, find_seen_scenes
from syn2real.datasets.sources import read_sources
from syn2real.datasets.splits import check_scenes_unseen, select_subset
from syn2real.datasets.storage import get_source_name, open_prepared_dataset
from syn2real.errors import InputError
from syn2real.files import PathLike, lock_output_directory
from syn2real.metrics.detection import evaluate_detections
from syn2real.models.loading import load_module
from syn2real.structures.scenes import Instance, Scene, SceneCollection, count_objects
from syn2real.survey.reader import read_pixel_sizes
from syn2real.tracking.inputs import DataInput, log_inputs
from syn2real.tracking.registry import load_checkpoint
from syn2real.tracking.runs import track_run
from syn2real.training.checkpoints import Checkpoint

RUN_STATE_FILE = ".mlflow-evaluate.json"
DEFAULT_SAMPLE_COUNT = 200


def evaluate_model(
    sources: list[Path],
    model: PathLike,
    output_directory: Path,
    split: Split | None,
    experiment: str,
    sample_count: int | None,
    sampler: SamplerName | None,
    overrides: Overrides | None,
) -> dict[str, float]:
    """Evaluate a detector or a generator, and return its metrics.

    Args:
        sources: A prepared dataset or, for a detector, any labelled sources.
        model: A checkpoint or registry URI.
        output_directory: Receives scores.json and the figures.
        split: For a detector, the split of a prepared dataset.
        experiment: The MLflow experiment.
        sample_count: For a generator, the number of samples.
        sampler: For a generator.
        overrides: For a generator, the `quality` settings.
    """
    checkpoint = load_checkpoint(model, None)
    if checkpoint.metadata.kind == "detector":
        if sample_count or sampler or overrides:
            raise InputError(f"{model}: is a detector, and --count, --sampler and --quality are for generators")
        with extract_archives() as extract:
            metrics = _evaluate_detector(checkpoint, sources, output_directory, split, experiment, extract)
    elif split:
        raise InputError(f"{model}: is a generator, and --split is for detectors")
    else:
        settings = replace(
            checkpoint.settings, experiment=experiment, quality=load_settings("cpu", None, overrides).quality
        )
        dataset, sampler = open_generator_dataset(checkpoint, sources), sampler or settings.generator.sampler
        metrics = _evaluate_generator(
            checkpoint, dataset, output_directory, sample_count or DEFAULT_SAMPLE_COUNT, sampler, settings
        )
    print_message(f"Scores and figures: {output_directory}\nNext: syn2real ui")
    return metrics


def resolve_split_name(checkpoint: Checkpoint, dataset: SceneCollection, scenes: list[Scene], split_name: str) -> str:
    """Return the name under which to report metrics, or raise `InputError` if the detector trained on the scenes.

    Args:
        checkpoint: The detector.
        dataset: The dataset of `scenes`.
        scenes: The scenes to evaluate.
        split_name: Their split in `dataset`. It becomes "validation" if any of them helped to choose the threshold.
    """
    hashes = checkpoint.metadata.scene_hashes
    check_scenes_unseen(checkpoint.name, checkpoint.training_scenes, dataset, scenes)
    if (
        select_subset(dataset, checkpoint.settings.dataset).compute_fingerprint()
        == checkpoint.metadata.dataset_fingerprint
    ):
        return split_name  # its own splits, which were compared by content when they were assigned
    if not hashes or (dataset.is_chips and not dataset.source_hashes):
        print_message(
            f"{dataset.directory if hashes else checkpoint.name}: predates content hashes, so a training or validation "
            "image that was saved again or cropped cannot be recognized"
        )
    check_content_unseen(checkpoint.name, hashes, dataset, scenes)
    if split_name == "test" and (validation_scenes := find_seen_scenes(scenes, hashes.get("validation", {}), dataset)):
        print_message(
            f"{len(validation_scenes)} of these {len(scenes)} images, such as {validation_scenes[0].path.name}, show "
            f"the seabed on which {checkpoint.name} was validated, so the metrics are reported as validation"
        )
        return "validation"
    return split_name


def _evaluate_generator(
    checkpoint: Checkpoint,
    dataset: SceneCollection,
    directory: Path,
    count: int,
    sampler: SamplerName,
    settings: Settings,
) -> dict[str, float]:
    evaluator = create_evaluator(dataset, settings)
    identity = {"model": checkpoint.id, "dataset": dataset.compute_fingerprint(), "count": count}
    identity |= {"sampler": sampler, "features": settings.quality.features}
    output_paths = [directory / name for name in (SCORES_FILE, SAMPLES_FILE, NEAREST_FILE, REAL_FILE)]
    with (
        lock_output_directory(directory, "evaluate", identity, output_paths),
        track_run(
            directory / RUN_STATE_FILE, f"evaluate {directory.resolve().name}", settings.experiment, identity
        ) as run,
    ):
        log_inputs(run, [DataInput.from_dataset(dataset, str(identity["dataset"]))])
        synthetic = write_synthetic_dataset(checkpoint, dataset, directory / "samples", count, 0, sampler)
        return publish_generator_metrics(run, evaluator, synthetic, directory)


def _evaluate_detector(
    checkpoint: Checkpoint,
    sources: list[Path],
    directory: Path,
    split: Split | None,
    experiment: str,
    extract: ArchiveExtractor,
) -> dict[str, float]:
    metadata, threshold = checkpoint.metadata, checkpoint.threshold
    dataset, split_name, scenes = _load_scenes(
        [extract(source) for source in sources], split, checkpoint.settings.dataset
    )
    print_warnings([extract.restore_paths(warning) for warning in dataset.warnings])
    if not count_objects(scenes):
        raise InputError(f"{sources[0]}: the {split_name} split contains no objects")
    split_name = resolve_split_name(checkpoint, dataset, scenes, split_name)
    scenes = _rename_classes(scenes, metadata.classes)
    if not set(map(normalize_class_name, dataset.classes)) & set(map(normalize_class_name, metadata.classes)):
        raise InputError(f"{sources[0]}: has classes {dataset.classes}, but the detector has {metadata.classes}")
    adapted_digests = metadata.site_scenes.keys() | {
        scene.digest for scene in find_seen_scenes(scenes, metadata.scene_hashes.get("site", {}), dataset)
    }
    if adapted_count := sum(scene.digest in adapted_digests for scene in scenes):
        print_message(
            f"{checkpoint.name} was adapted to {adapted_count} of these {len(scenes)} images, without their labels"
        )
    identity = {"model": metadata.run_id, "dataset": dataset.compute_fingerprint(), "split": split_name}
    output_paths = [directory / name for name in (SCORES_FILE, PD_CURVE_FILE, OVERLAYS_FILE)]
    with (
        lock_output_directory(directory, "evaluate", identity, output_paths),
        track_run(directory / RUN_STATE_FILE, f"evaluate {directory.resolve().name}", experiment, identity) as run,
    ):
        named = replace(dataset, source_names=dataset.source_names or list(map(get_source_name, sources)))
        log_inputs(run, [DataInput.from_dataset(named, identity["dataset"])])
        detector = load_module(checkpoint)
        predictions = predict_scenes(detector, scenes)
        result = evaluate_detections(scenes, predictions, threshold)
        add_false_alarms_per_km2(result, scenes, detector.preprocessing, metadata.metres_per_px)
        save_figures(directory, {split_name: result}, draw_overlay_grid(scenes, predictions, threshold))
        publish_detector_metrics(run, {split_name: result}, directory)
    return result.metrics


def _load_scenes(
    sources: list[Path], split: Split | None, settings: DatasetSettings
) -> tuple[SceneCollection, str, list[Scene]]:
    """Return the whole dataset, since the leakage check needs every group, and the split's name and scenes."""
    if dataset := open_prepared_dataset(sources):
        split = split or ("test" if dataset.get_split("test") else "validation")
        return dataset, split, select_subset(dataset, settings).get_split(split)
    if split:
        raise InputError(f"{sources[0]}: not a prepared dataset, so it has no {split} split")
    dataset = read_sources(sources)
    read_pixel_sizes(dataset.scenes)
    dataset.warnings += inspect_scenes(dataset.scenes, settings.waterfall)
    return dataset, "test", select_subset(dataset, DatasetSettings(only_class=settings.only_class)).get_split("train")


def _rename_classes(scenes: list[Scene], classes: list[str]) -> list[Scene]:
    """Spell each label as the detector does. Earlier releases stored class names without normalizing them."""
    class_by_normal_form = {normalize_class_name(name): name for name in classes}

    def rename(instance: Instance) -> Instance:
        return replace(instance, label=class_by_normal_form.get(normalize_class_name(instance.label), instance.label))

    return [replace(scene, instances=list(map(rename, scene.instances))) for scene in scenes]
