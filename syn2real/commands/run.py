"""`syn2real run`"""

import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from syn2real.commands.adaptation import (
    CANDIDATES_FILE,
    create_adaptation_job,
    read_site,
    write_candidates,
    write_site_backgrounds,
    write_site_views,
)
from syn2real.commands.composited import DETECTABILITY_FIGURE, DETECTABILITY_FILE, measure_detectability
from syn2real.commands.detector_evaluation import log_detection_metrics, predict_scenes
from syn2real.commands.generate import PREVIEW_FILE, write_synthetic_dataset
from syn2real.commands.predict import get_inference_metadata
from syn2real.commands.prepare import load_real_dataset
from syn2real.commands.report import CONTROL_DIRECTORY, REPORT_FILE, SITE_DIRECTORY, write_report
from syn2real.commands.train_detector import create_datamodule, train_detector
from syn2real.commands.train_generator import train_generator
from syn2real.commands.training_job import TrainingJob
from syn2real.config import DEFAULT_CONTACTS_PER_KM2, Settings
from syn2real.console import format_command, print_message
from syn2real.datasets.storage import get_source_name
from syn2real.errors import InputError
from syn2real.files import hash_value, lock_output_directory, read_json
from syn2real.inference.threshold import choose_threshold, estimate_area_m2
from syn2real.metrics.detection import DetectionMetrics
from syn2real.models.loading import composites_objects, get_model_class, load_module
from syn2real.models.mask_rcnn import MaskRCNN, load_pretrained_weights
from syn2real.structures.scenes import Scene, SceneCollection
from syn2real.survey.reader import ASSUMED_OBJECT_M
from syn2real.synthesis.targets import read_targets
from syn2real.tracking.inputs import DataInput, log_inputs
from syn2real.tracking.runs import Run, track_run
from syn2real.training.checkpoints import IMPLIED_SETTINGS, Checkpoint
from syn2real.training.distributed import launch_distributed
from syn2real.transforms.preprocessing import PreprocessingConfig

UNLABELLED_CLASS = "object"
RUN_OUTPUTS = ("generator/last.ckpt", "generator.ckpt", "synthetic", "detector/last.ckpt", "detector.ckpt", REPORT_FILE)


def run_pipeline(
    sources: list[Path], site: list[Path], output_directory: Path, settings: Settings, device_count: int
) -> Path:
    """Run every stage that is not complete, and return the path of the detector's checkpoint.

    Args:
        sources: The labelled data. With none, the detector learns rendered objects alone.
        site: Unlabelled data to adapt to, if any.
        output_directory: Receives every stage's files.
        settings: The settings.
        device_count: Number of ranks.
    """
    if settings.generator.network != "painter":
        raise InputError("generator.network: `run` needs the labels of `painter`; use `train` and `label`, or `study`")
    with launch_distributed(device_count) as context, tempfile.TemporaryDirectory() as temporary_directory:
        if sources:
            dataset, settings = load_real_dataset(sources, output_directory / "dataset", settings)
            settings = _resolve_sources(dataset, settings)
        else:
            dataset, settings = _create_unlabelled_dataset(site, output_directory, settings)
        _check_models(settings)
        params = settings.get_result_settings() | {"fingerprint": dataset.compute_fingerprint()}
        site_scenes = read_site(site, dataset, settings, Path(temporary_directory)) if site else []
        if site_scenes:
            params |= settings.to_flat_dict("adaptation") | {
                "site": hash_value([scene.digest for scene in site_scenes])
            }
        output_paths, run_name = [output_directory / name for name in RUN_OUTPUTS], output_directory.resolve().name
        with (
            lock_output_directory(output_directory, "run", params, output_paths, IMPLIED_SETTINGS),
            track_run(output_directory / ".mlflow-run.json", run_name, settings.experiment, params) as run,
        ):
            run.log_config(asdict(settings))
            log_inputs(run, [DataInput.from_dataset(dataset, params["fingerprint"])] if sources else [])
            job = TrainingJob("detector", settings, dataset, output_directory, parent_run_id=run.id, context=context)
            path = _train_models(job, site_scenes, [f"site {get_source_name(source)}" for source in site], run)
            for split, scores in Checkpoint.read(path, "detector").metadata.scores.items():
                log_detection_metrics(run, split, DetectionMetrics(**scores))
            run.log_file(write_report(output_directory))
    next_command = format_command(
        "syn2real predict", *(site or [Path("IMAGES")]), "--model", path, "--out", output_directory / "contacts"
    )
    print_message(
        f"Detector: {path}\nReport:   {output_directory / REPORT_FILE}\nNext: {next_command}\n      syn2real ui"
    )
    return path


def _check_models(settings: Settings) -> None:
    """Report an invalid class or unavailable weights now, and not after another model has trained."""
    get_model_class(settings, "generator")
    if settings.detector.targets_file:
        read_targets(Path(settings.detector.targets_file))
    if issubclass(get_model_class(settings, "detector"), MaskRCNN):
        detector = settings.detector
        load_pretrained_weights(detector.network, detector.backbone, detector.pretrained, detector.backbone_file)


def _resolve_sources(dataset: SceneCollection, settings: Settings) -> Settings:
    """Return the settings with the default mix filled in: every source that the network and the images allow."""
    detector, sources = settings.detector, settings.detector.sources
    if settings.synthetic == 0 and (sources or detector.targets_file):
        raise InputError("--synthetic 0: is the real-only control, so it takes no detector.sources or targets_file")
    if sources is None and settings.synthetic != 0 and composites_objects(settings) and detector.use_real:
        sources = ["pasted"]
        if PreprocessingConfig.from_scenes(dataset, settings.dataset.object_px).has_fixed_shadow_direction:
            sources = ["rendered", "pasted"]
        else:
            print_message("The images are not side-scan waterfalls, so objects are pasted but not rendered")
    return settings.with_values({"detector.sources": sources})


def _create_unlabelled_dataset(
    site: list[Path], directory: Path, settings: Settings
) -> tuple[SceneCollection, Settings]:
    detector = settings.detector
    if not site:
        raise InputError("run: needs labelled data, or an unlabelled survey as --site")
    if settings.synthetic == 0 or not composites_objects(settings) or detector.sources not in (None, ["rendered"]):
        raise InputError("run: with no labelled data, only the dense detector can be trained, on rendered objects")
    targets = read_targets(Path(detector.targets_file)) if detector.targets_file else ()
    classes = list(dict.fromkeys(target.name for target in targets)) or [UNLABELLED_CLASS]
    values = {"synthetic": None, "control": False, "detector.sources": ["rendered"], "detector.use_real": False}
    return SceneCollection(classes, [], directory), settings.with_values(values)


def _train_models(job: TrainingJob, site_scenes: list[Scene], site_names: list[str], run: Run) -> Path:
    """Train the control and the generator as needed, and then the detector of `job` on their output."""
    settings, directory, control, backgrounds, mix = job.settings, job.output_directory, None, None, []
    fine_tunes_control = bool(site_scenes) and not composites_objects(settings)
    if fine_tunes_control or (settings.control and (site_scenes or settings.synthetic or settings.detector.sources)):
        real_only = settings.with_values({"detector.sources": None, "detector.targets_file": None})
        name = f"{settings.detector.name}-{CONTROL_DIRECTORY}"
        control_path = train_detector(
            replace(job, settings=real_only, output_directory=directory / CONTROL_DIRECTORY, model_name=name)
        )
    if fine_tunes_control:
        control = Checkpoint.read(control_path, "detector")
        backgrounds = write_site_backgrounds(
            control, site_scenes, job.dataset, directory / SITE_DIRECTORY, settings.adaptation
        )
        mix.append(backgrounds)
    elif site_scenes:
        mix.append(write_site_views(site_scenes, job.dataset, directory / SITE_DIRECTORY, settings))
        if (
            not job.dataset.scenes
            and not settings.dataset.metres_per_px
            and not all(scene.scale for scene in site_scenes)
        ):
            print_message(
                f"Plain waterfalls have no scale, so they are assumed to be "
                f"{settings.dataset.swath_m:g} m wide; see --dataset.swath_m"
            )
    if settings.synthetic:
        generator = Checkpoint.read(train_generator(replace(job, kind="generator"), with_metrics=False), "generator")
        mix.append(
            write_synthetic_dataset(
                generator, job.dataset, directory / "synthetic", settings.synthetic, settings.seed, site=backgrounds
            )
        )
        run.log_file(directory / "synthetic" / PREVIEW_FILE)
    job = replace(job, mix=[replace(data, source_names=site_names) if data.is_background else data for data in mix])
    path = train_detector(create_adaptation_job(job, control) if control else job)
    if site_scenes and not control:
        _assess_site(job, site_scenes, run)
    return path


def _assess_site(job: TrainingJob, scenes: list[Scene], run: Run) -> None:
    """List the site's possible objects, and measure which rendered objects would be missed at its threshold."""
    settings, directory = job.settings, job.output_directory / SITE_DIRECTORY
    is_rendered = "rendered" in (settings.detector.sources or ())
    if not (directory / CANDIDATES_FILE).exists():
        checkpoint = Checkpoint.read(job.checkpoint_path, "detector")
        detector, metadata = load_module(checkpoint), get_inference_metadata(checkpoint)
        predictions = predict_scenes(detector, scenes, "Predicting on the site", with_masks=False)
        if is_rendered:
            sampler = create_datamodule(job).create_composite_sampler(detector.input_spec, settings.seed)
            scores = (detection.score for scene in predictions for detection in scene.instances)
            pixel_m = metadata.metres_per_px or ASSUMED_OBJECT_M / metadata.object_px
            area_m2 = sum(
                estimate_area_m2(detector.preprocessing, scene.size, scene.is_waterfall, scene.scale, pixel_m)
                for scene in scenes
            )
            threshold = settings.detector.threshold or choose_threshold(scores, area_m2, DEFAULT_CONTACTS_PER_KM2)
            measure_detectability(detector, sampler, threshold, settings.adaptation.rendered_objects, directory)
        write_candidates(predictions, settings.adaptation.suspect_score, directory)
    if is_rendered:
        table = read_json(directory / DETECTABILITY_FILE)
        run.log_metrics("rendered", {"pd_at_threshold": table["pd"], "threshold": table["threshold"]})
        for name in (DETECTABILITY_FILE, DETECTABILITY_FIGURE):
            run.log_file(directory / name)
