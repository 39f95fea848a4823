"""Adapting to a site: reading its unlabelled images, and turning them into backgrounds that are safe to train on."""

import statistics
from dataclasses import dataclass, replace
from pathlib import Path

from syn2real.commands.detector_evaluation import predict_scenes
from syn2real.commands.generate import DATASET_OUTPUTS, PREVIEW_FILE
from syn2real.commands.training_job import TrainingJob
from syn2real.config import AdaptationSettings, Settings
from syn2real.console import print_message, print_warnings, track_progress
from syn2real.datasets.deduplication import inspect_scenes
from syn2real.datasets.formats.predictions import write_contacts
from syn2real.datasets.images import get_png_name, get_relative_names, write_png
from syn2real.datasets.leakage import compute_scene_hashes, find_seen_scenes
from syn2real.datasets.sources import find_images
from syn2real.datasets.splits import get_training_scenes, subsample_evenly
from syn2real.datasets.storage import ANNOTATIONS_FILE, open_dataset, open_synthetic_dataset, save_dataset
from syn2real.errors import InputError
from syn2real.files import hash_file, hash_value, lock_output_directory
from syn2real.models.loading import load_module
from syn2real.structures.boxes import get_image_size
from syn2real.structures.scenes import BACKGROUND_LABELS, Contact, Scene, SceneCollection, count_objects
from syn2real.survey.reader import SurveyReader
from syn2real.synthesis.backgrounds import write_backgrounds
from syn2real.synthesis.rendering import fit_unlabelled_scale
from syn2real.synthesis.targets import read_targets
from syn2real.training.checkpoints import Checkpoint
from syn2real.transforms.preprocessing import PreprocessingConfig, SceneSampler
from syn2real.visualization.images import draw_erased_candidates

CANDIDATES_FILE = "suspects.csv"


@dataclass(frozen=True)
class WorkingScale:
    """How a detector scales its images.

    Attributes:
        preprocessing: The scaling of plain images.
        object_px: The median size of an object after scaling.
        pixel_m: The size of a pixel after scaling, if known.
    """

    preprocessing: PreprocessingConfig
    object_px: float
    pixel_m: float | None

    @classmethod
    def fit(cls, dataset: SceneCollection, settings: Settings) -> WorkingScale:
        """Fit it to the training labels or, if the settings use none, to the targets that are rendered.

        Args:
            dataset: The labelled data.
            settings: The `dataset` and `detector` settings.
        """
        detector = settings.detector
        if detector.sources and not detector.use_real:
            targets = read_targets(Path(detector.targets_file) if detector.targets_file else None)
            preprocessing, pixel_m = fit_unlabelled_scale(targets, settings.dataset)
            return cls(preprocessing, settings.dataset.object_px, pixel_m)
        sampler = SceneSampler(
            dataset.get_split("train"), PreprocessingConfig.from_scenes(dataset, settings.dataset.object_px)
        )
        return cls(sampler.preprocessing, sampler.object_px, sampler.get_pixel_m(settings.dataset.metres_per_px))


def read_site(
    sources: list[Path], dataset: SceneCollection, settings: Settings, temporary_directory: Path
) -> list[Scene]:
    """Return a site's distinct scenes, excluding those that share seabed with training or validation scenes.

    Args:
        sources: Images, recordings or mosaics, or directories of them. Label files beside them are not read.
        dataset: The labelled data.
        settings: The object size, the pixel size and the maximum number of scenes.
        temporary_directory: Receives the frames of recordings and mosaics.
    """
    scenes = _read_scenes(find_images(sources), dataset, settings, temporary_directory)
    frame_layouts = [(scene, scene.is_waterfall) for scene in scenes if scene.scale]
    inspect_scenes(scenes, settings.dataset.waterfall)
    for scene, is_waterfall in frame_layouts:  # known from the file, so not left to detection
        scene.is_waterfall = is_waterfall
    # Labelled objects must not become backgrounds, and validation backgrounds would bias the threshold.
    labelled = compute_scene_hashes(dataset.get_split("train") + dataset.get_split("validation"), dataset)
    seen_groups = {scene.group for scene in find_seen_scenes(scenes, labelled)}
    site_scenes = [scene for scene in scenes if not scene.is_copy and scene.group not in seen_groups]
    if not site_scenes:
        raise InputError(
            f"{', '.join(map(str, sources))}: every image is a labelled one, or overlaps one; --site is for new ones"
        )
    print_message(f"Site: {len(site_scenes)} of {len(scenes)} images read are distinct, and new seabed")
    return site_scenes


def write_site_backgrounds(
    control: Checkpoint, scenes: list[Scene], dataset: SceneCollection, directory: Path, settings: AdaptationSettings
) -> SceneCollection:
    """Write and return a dataset of the site's scenes, with every candidate object erased.

    Args:
        control: The real-only detector that finds the candidates.
        scenes: From `read_site`.
        dataset: The labelled data.
        directory: Receives the dataset.
        settings: Its `suspect_score` is the lowest score of a candidate.
    """
    site, min_score = {scene.digest: scene.path.name for scene in scenes}, settings.suspect_score
    identity = {"control": control.metadata.run_id, "site": hash_value(site), "suspect_score": min_score}
    with lock_output_directory(
        directory, "site", identity, [directory / name for name in (*DATASET_OUTPUTS, CANDIDATES_FILE)]
    ):
        if not (directory / ANNOTATIONS_FILE).exists():
            detector = load_module(control)
            predictions = predict_scenes(detector, scenes, "Predicting on the site", with_masks=False)
            backgrounds = SceneCollection(
                dataset.classes, [], directory, source_scenes=get_training_scenes(dataset), site_scenes=site
            )
            backgrounds.object_px = SceneSampler(dataset.get_split("train"), detector.preprocessing).object_px
            backgrounds.site_hashes = compute_scene_hashes(scenes)
            backgrounds.provenance = {"labels": BACKGROUND_LABELS}
            for index, scene in enumerate(
                track_progress(predictions, "Erasing candidates", unit=" scenes", leave=False)
            ):
                stem = directory / "images" / f"seabed_{index:06}"
                backgrounds.scenes += write_backgrounds(scene, detector.preprocessing, min_score, stem)
            candidates = write_candidates(predictions, min_score, directory)
            write_png(
                directory / PREVIEW_FILE, draw_erased_candidates(candidates, backgrounds.scenes, detector.preprocessing)
            )
            save_dataset(backgrounds)
            print_message(
                f"Erased {count_objects(candidates)} possible objects, listed in {directory / CANDIDATES_FILE}"
            )
    return open_synthetic_dataset(directory)


def write_site_views(
    scenes: list[Scene], dataset: SceneCollection, directory: Path, settings: Settings
) -> SceneCollection:
    """Write and return a dataset of the site's scenes at working scale, unaltered, for the dense detector.

    Args:
        scenes: From `read_site`.
        dataset: The labelled data, which may have no scenes.
        directory: Receives the dataset.
        settings: They determine the scale.
    """
    scale, site = WorkingScale.fit(dataset, settings), {scene.digest: scene.path.name for scene in scenes}
    preprocessing, plain_scenes = scale.preprocessing, [scene for scene in scenes if not scene.scale]
    if not settings.detector.use_real and preprocessing.swath_px and plain_scenes:
        if unscaled := next((scene for scene in plain_scenes if not scene.is_waterfall), None):
            raise InputError(
                f"{unscaled.path}: is not a two-sided waterfall, so its scale is unknown; give --dataset.metres_per_px"
            )
        widths = [scene.size[0] for scene in plain_scenes]
        preprocessing = replace(
            preprocessing,
            scale=preprocessing.swath_px / statistics.median(widths),
            waterfall_widths=sorted(set(widths)),
        )
    identity = {
        "site": hash_value(site),
        "preprocessing": preprocessing.to_dict(),
        "labels": dataset.compute_fingerprint(),
    }
    with lock_output_directory(directory, "site", identity, [directory / name for name in DATASET_OUTPUTS]):
        if not (directory / ANNOTATIONS_FILE).exists():
            views = SceneCollection(
                dataset.classes, [], directory, source_scenes=get_training_scenes(dataset), site_scenes=site
            )
            views.object_px, views.provenance = (
                scale.object_px,
                {"labels": BACKGROUND_LABELS, "preprocessing": preprocessing.to_dict()},
            )
            for index, scene in enumerate(track_progress(scenes, "Scaling the site", unit=" scenes", leave=False)):
                stem = directory / "images" / f"seabed_{index:06}"
                views.scenes += write_backgrounds(replace(scene, instances=[]), preprocessing, 1, stem)
            save_dataset(views)
    stored = open_dataset(directory)
    assert stored
    return stored


def write_candidates(predictions: list[Scene], min_score: float, directory: Path) -> list[Scene]:
    """Write suspects.csv, and return the scenes with only the detections that it lists.

    Args:
        predictions: The detections in each of a site's scenes.
        min_score: The lowest score listed.
        directory: The site's dataset.
    """
    candidates = [
        replace(scene, instances=[detection for detection in scene.instances if detection.score >= min_score])
        for scene in predictions
    ]
    named = zip(candidates, get_relative_names([scene.path for scene in predictions]), strict=True)
    write_contacts(
        directory / CANDIDATES_FILE,
        [Contact(name, detection) for scene, name in named for detection in scene.instances],
    )
    return candidates


def create_adaptation_job(job: TrainingJob, control: Checkpoint) -> TrainingJob:
    """Return a copy of a job that fine-tunes the control, with the `adaptation` settings.

    Args:
        job: A detector's job.
        control: The real-only detector.
    """
    adaptation = job.settings.adaptation
    detector = replace(
        job.settings.detector,
        steps=adaptation.steps,
        epochs=None,
        learning_rate=adaptation.learning_rate,
        synthetic_share=adaptation.synthetic_share,
    )
    return replace(
        job,
        settings=replace(job.settings, detector=detector),
        initial=control,
        initial_fraction=adaptation.control_share,
    )


def _read_scenes(paths: list[Path], dataset: SceneCollection, settings: Settings, frame_directory: Path) -> list[Scene]:
    scale = WorkingScale.fit(dataset, settings)
    reader = SurveyReader(scale.object_px, scale.pixel_m)
    frames, scenes = [], []
    for path, name in zip(paths, get_relative_names(paths), strict=True):
        survey = reader(path)
        reader.warnings += [survey.corruption_error] if survey.corruption_error else []
        frames += [(path, name, read_frame) for read_frame in survey.frames]
    print_warnings(reader.warnings)
    for path, name, read_frame in track_progress(
        subsample_evenly(frames, settings.adaptation.scenes), "Reading the site", leave=False
    ):
        if frame := read_frame():
            if frame.name_suffix:
                write_png(path := frame_directory / get_png_name(name, frame.name_suffix), frame.pixels)
            scene = Scene(path, get_image_size(frame.pixels), digest=hash_file(path), scale=frame.scale)
            scenes.append(replace(scene, is_waterfall=bool(frame.is_waterfall)))
    return scenes
