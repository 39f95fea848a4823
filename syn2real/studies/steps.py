"""The handler of each step kind. A handler reads its dependencies' directories and writes only to its own.

Each returns a JSON-serializable result, which the runner stores in done.json.
"""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from syn2real.commands.adaptation import create_adaptation_job, write_site_backgrounds, write_site_views
from syn2real.commands.detector_evaluation import evaluate_test_split, predict_scenes, publish_detector_metrics
from syn2real.commands.generate import finalize_dataset, write_sample, write_synthetic_dataset
from syn2real.commands.generator_evaluation import create_evaluator, publish_generator_metrics
from syn2real.commands.label import label_with_model
from syn2real.commands.prepare import load_real_dataset
from syn2real.commands.train_detector import train_detector
from syn2real.commands.train_generator import train_generator
from syn2real.commands.training_job import TrainingJob
from syn2real.config import ModelKind, Settings
from syn2real.datasets.images import read_grayscale
from syn2real.datasets.splits import get_training_scenes, split_into_two_folds, subsample_evenly
from syn2real.datasets.storage import open_synthetic_dataset
from syn2real.errors import InputError
from syn2real.models.generation import SyntheticSample, generate_copy_paste
from syn2real.models.loading import load_module
from syn2real.structures.scenes import SceneCollection, count_objects
from syn2real.studies.plan import Step
from syn2real.tracking.inputs import DataInput, log_inputs
from syn2real.tracking.runs import track_run
from syn2real.training.checkpoints import Checkpoint
from syn2real.transforms.augmentation import add_gaussian_noise, find_noise_sigma, generate_augmented_crops
from syn2real.transforms.crops import crop_objects
from syn2real.transforms.preprocessing import PreprocessingConfig, SceneSampler

StepResult = dict[str, Any]

EMPTY_TEST_SPLIT_MESSAGE = "the test split contains no objects; give the study `test` sources, or set dataset.test"


@dataclass(frozen=True)
class Workspace:
    """The context that all steps of a study have in common. It is pickled for worker processes.

    Attributes:
        steps_directory: Parent of the step directories.
        experiment: MLflow experiment name.
        parent_run_id: Id of the study's MLflow run.
    """

    steps_directory: Path
    experiment: str
    parent_run_id: str

    def get_directory(self, step: Step) -> Path:
        """Return the output directory of `step`, which may not exist yet."""
        return self.steps_directory / step.name

    def get_settings(self, step: Step) -> Settings:
        """Return the settings of `step`, including its unhashed ones, with defaults for the rest."""
        unhashed = {name: value for name, value in step.unhashed_options.items() if name not in ("model", "source")}
        return Settings.from_flat(step.settings | unhashed | {"experiment": self.experiment})

    def load_dataset(self, step: Step) -> tuple[SceneCollection, Settings]:
        """Return a step's subset of the real data, and its settings with the values that the dataset fixes.

        Args:
            step: A step whose first dependency is a data step.
        """
        data_step = step.dependencies[0]
        prepared_directory = self.get_directory(data_step) / "dataset"  # absent if the source was already prepared
        source = prepared_directory if prepared_directory.exists() else Path(data_step.options["sources"][0])
        return load_real_dataset([source], prepared_directory, self.get_settings(step))

    def read_checkpoint(self, step: Step, kind: ModelKind) -> Checkpoint:
        """Read the final checkpoint of a training step.

        Args:
            step: A completed step.
            kind: The kind of model that it trained.
        """
        return Checkpoint.read(self.get_directory(step) / f"{kind}.ckpt", kind)


def prepare_data(workspace: Workspace, step: Step) -> StepResult:
    """Read and split the real data.

    Args:
        workspace: The study's context.
        step: Has the options "sources" and "test", and no dependencies.
    """
    sources, test_sources = ([Path(source) for source in step.options[name]] for name in ("sources", "test"))
    directory = workspace.get_directory(step) / "dataset"
    dataset, _ = load_real_dataset(sources, directory, workspace.get_settings(step), test_sources)
    return {"splits": dataset.summarize_splits()}


def extract_backgrounds(workspace: Workspace, step: Step) -> StepResult:
    """Write backgrounds from one fold of the test split, with the control's candidate detections erased.

    Args:
        workspace: The study's context.
        step: Depends on data, and on a control detector unless nothing is erased. The option "half" is the fold
            index, or None for the whole split.
    """
    dataset, settings = workspace.load_dataset(step)
    scenes, directory = dataset.get_split("test"), workspace.get_directory(step)
    if step.options["half"] is not None:
        if not all(folds := split_into_two_folds(scenes)):
            raise InputError(
                "the test split is one contiguous area of seabed, so it cannot be split into folds for a site"
            )
        scenes = folds[step.options["half"]]
    scenes = subsample_evenly(scenes, settings.adaptation.scenes)
    if len(step.dependencies) == 1:
        backgrounds = write_site_views(scenes, dataset, directory, settings)
    else:
        control = workspace.read_checkpoint(step.dependencies[1], "detector")
        backgrounds = write_site_backgrounds(control, scenes, dataset, directory, settings.adaptation)
    return {"images": len(backgrounds.site_scenes)}


def generate_samples(workspace: Workspace, step: Step) -> StepResult:
    """Write a synthetic dataset from a trained generator.

    Args:
        workspace: The study's context.
        step: Depends on (data, generator) and optionally on backgrounds. Has the option "count".
    """
    dataset, settings = workspace.load_dataset(step)
    synthetic = write_synthetic_dataset(
        workspace.read_checkpoint(step.dependencies[1], "generator"),
        dataset,
        workspace.get_directory(step),
        step.options["count"],
        settings.seed,
        settings.generator.sampler,
        settings.generator.ddim_steps,
        _open_backgrounds(workspace, step),
    )
    return _summarize_dataset(synthetic)


def paste_objects(workspace: Workspace, step: Step) -> StepResult:
    """Write a synthetic dataset by copy-pasting real training objects.

    Args:
        workspace: The study's context.
        step: Depends on data and optionally on backgrounds. Has the option "count".
    """
    sampler, template = _load_training_objects(workspace, step)
    backgrounds = _open_backgrounds(workspace, step)
    template.site_scenes = backgrounds.site_scenes if backgrounds else {}
    samples = generate_copy_paste(sampler, backgrounds, step.options["count"], step.settings["seed"])
    return _write_samples(workspace, step, template, samples)


def label_samples(workspace: Workspace, step: Step) -> StepResult:
    """Label unconditional samples with a detector.

    Args:
        workspace: The study's context.
        step: Depends on (samples, labeler).
    """
    samples = open_synthetic_dataset(workspace.get_directory(step.dependencies[0]))
    labeler = workspace.read_checkpoint(step.dependencies[1], "detector")
    return _summarize_dataset(label_with_model(samples, labeler, workspace.get_directory(step)))


def augment_chips(workspace: Workspace, step: Step) -> StepResult:
    """Write a dataset of augmented crops of real training objects.

    Args:
        workspace: The study's context.
        step: Depends on data. Has the option "count".
    """
    settings = workspace.get_settings(step)
    sampler, template = _load_training_objects(workspace, step)
    crops = list(crop_objects(sampler, settings.generator.image_px))
    augmented_crops = generate_augmented_crops(crops, step.options["count"], np.random.default_rng(settings.seed))
    samples = (SyntheticSample(crop.pixels, crop.instances) for crop in augmented_crops)
    return _write_samples(workspace, step, template, samples)


def add_noise(workspace: Workspace, step: Step) -> StepResult:
    """Write a copy of a synthetic dataset with added Gaussian noise.

    Args:
        workspace: The study's context.
        step: Depends on the input dataset, and optionally on a reference dataset whose noise level is matched.
            If there is no noisier reference, the noise level increases by the fraction in the option "by".
    """
    clean, *references = (open_synthetic_dataset(workspace.get_directory(source)) for source in step.dependencies)
    images = [read_grayscale(scene.path) for scene in clean.scenes]
    input_noise = _compute_mean_noise(clean)
    reference_noise = _compute_mean_noise(references[0]) if references else 0
    target_noise = reference_noise if reference_noise > input_noise else (1 + step.options["by"]) * input_noise
    sigma = find_noise_sigma(images, target_noise)
    rng = np.random.default_rng(step.settings["seed"])
    samples = (
        SyntheticSample(add_gaussian_noise(image, sigma, rng), scene.instances, scene.background, scene.range_span)
        for image, scene in zip(images, clean.scenes, strict=True)
    )
    return _write_samples(workspace, step, clean, samples) | {"added_sigma": sigma}


def fit_generator(workspace: Workspace, step: Step) -> StepResult:
    """Train a generator, or resume its training.

    Args:
        workspace: The study's context.
        step: Depends on data.
    """
    job = _create_training_job(workspace, "generator", step)
    return _finalize_training(job, train_generator(job))


def evaluate_samples(workspace: Workspace, step: Step) -> StepResult:
    """Compute the quality metrics of generated samples, and log them to a new MLflow run.

    Args:
        workspace: The study's context.
        step: Depends on (data, samples).
    """
    directory = workspace.get_directory(step)
    samples = open_synthetic_dataset(workspace.get_directory(step.dependencies[1]))
    dataset, settings = workspace.load_dataset(step)
    evaluator = create_evaluator(dataset, settings)
    params = step.settings | step.dependencies[1].settings | {"device": samples.provenance["device"]}
    with track_run(
        directory / ".mlflow.json", step.title, workspace.experiment, params, workspace.parent_run_id
    ) as run:
        inputs = dataset, replace(samples, source_names=[_get_source_name(step.dependencies[1])])
        log_inputs(run, [DataInput.from_dataset(data, data.compute_fingerprint()) for data in inputs])
        metrics = publish_generator_metrics(run, evaluator, samples, directory)
    return {"run_id": run.id, "metrics": metrics, "device": params["device"]}


def fit_detector(workspace: Workspace, step: Step) -> StepResult:
    """Train a detector on a mix, and evaluate it on the test split.

    Args:
        workspace: The study's context.
        step: Depends on (data, *sources).
    """
    job = _create_training_job(workspace, "detector", step, step.dependencies[1:])
    if not count_objects(job.dataset.get_split("test")):
        raise InputError(EMPTY_TEST_SPLIT_MESSAGE)
    job = _drop_test_split_of_fold(job, step)
    return _finalize_training(job, train_detector(job))


def adapt_detector(workspace: Workspace, step: Step) -> StepResult:
    """Fine-tune the control detector on a mix.

    Args:
        workspace: The study's context.
        step: Depends on (data, control detector, *sources).
    """
    job = _create_training_job(workspace, "detector", step, step.dependencies[2:])
    control = workspace.read_checkpoint(step.dependencies[1], "detector")
    job = create_adaptation_job(_drop_test_split_of_fold(job, step), control)
    return _finalize_training(job, train_detector(job))


def evaluate_pooled_folds(workspace: Workspace, step: Step) -> StepResult:
    """Evaluate the pooled predictions of the two cross-fitted detectors on the test split.

    Args:
        workspace: The study's context.
        step: Depends on (data, detector of fold 0, detector of fold 1). If the option "own" is true, each detector
            predicts the fold that it adapted to; otherwise it predicts the other fold.
    """
    dataset, _ = workspace.load_dataset(step)
    directory, test_scenes = workspace.get_directory(step) / "detector", dataset.get_split("test")
    checkpoints = [workspace.read_checkpoint(fold_step, "detector") for fold_step in step.dependencies[1:]]
    evaluated_folds = split_into_two_folds(test_scenes)[:: 1 if step.options["own"] else -1]
    predictions = {
        scene.path: scene
        for checkpoint, fold in zip(checkpoints, evaluated_folds, strict=True)
        for scene in predict_scenes(load_module(checkpoint), fold)
    }
    threshold = float(np.mean([checkpoint.threshold for checkpoint in checkpoints]))
    metrics = evaluate_test_split(dataset, [predictions[scene.path] for scene in test_scenes], threshold, directory)
    run_state_path = directory / ".mlflow.json"
    with track_run(run_state_path, step.title, workspace.experiment, step.settings, workspace.parent_run_id) as run:
        log_inputs(run, [DataInput.from_dataset(dataset, dataset.compute_fingerprint())])
        publish_detector_metrics(run, {"test": metrics}, directory)
    pooled_result = {"run_id": run.id, "splits": dataset.summarize_splits(), "scores": asdict(metrics)}
    return _summarize_checkpoint(checkpoints[0]) | pooled_result


def _load_training_objects(workspace: Workspace, step: Step) -> tuple[SceneSampler, SceneCollection]:
    """Return a sampler of the training split, and an empty dataset with the metadata of images derived from it."""
    dataset, settings = workspace.load_dataset(step)
    preprocessing = PreprocessingConfig.from_scenes(dataset, settings.dataset.object_px)
    sampler = SceneSampler(dataset.get_split("train"), preprocessing)
    template = SceneCollection(
        dataset.classes,
        [],
        source_scenes=get_training_scenes(dataset),
        object_px=sampler.object_px,
        provenance={"labels": "real"},
    )
    return sampler, template


def _get_source_name(step: Step) -> str:
    return "site" if step.kind == "seabed" else step.unhashed_options["source"]


def _open_backgrounds(workspace: Workspace, step: Step) -> SceneCollection | None:
    background_step = next((dependency for dependency in step.dependencies if dependency.kind == "seabed"), None)
    return open_synthetic_dataset(workspace.get_directory(background_step)) if background_step else None


def _write_samples(
    workspace: Workspace, step: Step, template: SceneCollection, samples: Iterable[SyntheticSample]
) -> StepResult:
    directory = workspace.get_directory(step)
    scenes = [write_sample(directory, index, sample) for index, sample in enumerate(samples)]
    dataset = replace(template, scenes=scenes, directory=directory)
    finalize_dataset(dataset)
    return _summarize_dataset(dataset)


def _summarize_dataset(dataset: SceneCollection) -> StepResult:
    return {
        "images": len(dataset.scenes),
        "with_objects": sum(bool(scene.instances) for scene in dataset.scenes),
        "noise": _compute_mean_noise(dataset),
        "labels": dataset.provenance["labels"],
    }


def _compute_mean_noise(dataset: SceneCollection) -> float:
    return float(np.mean([read_grayscale(scene.path).std() for scene in dataset.scenes]))


def _create_training_job(
    workspace: Workspace, kind: ModelKind, step: Step, source_steps: Iterable[Step] = ()
) -> TrainingJob:
    dataset, settings = workspace.load_dataset(step)
    return TrainingJob(
        kind,
        settings,
        dataset,
        workspace.get_directory(step),
        [
            replace(
                open_synthetic_dataset(workspace.get_directory(source_step)),
                source_names=[_get_source_name(source_step)],
            )
            for source_step in source_steps
        ],
        parent_run_id=workspace.parent_run_id,
        run_name=step.title,
        model_name=step.unhashed_options["model"],
    )


def _drop_test_split_of_fold(job: TrainingJob, step: Step) -> TrainingJob:
    """A detector that adapts to one fold is tested together with the other fold's, by `evaluate_pooled_folds`."""
    if all(dependency.options.get("half") is None for dependency in step.dependencies):
        return job
    return replace(
        job, dataset=replace(job.dataset, scenes=[scene for scene in job.dataset.scenes if scene.split != "test"])
    )


def _finalize_training(job: TrainingJob, checkpoint_path: Path) -> StepResult:
    job.last_checkpoint_path.unlink(missing_ok=True)  # the final checkpoint is a superset of last.ckpt
    return _summarize_checkpoint(Checkpoint.read(checkpoint_path, job.kind))


def _summarize_checkpoint(checkpoint: Checkpoint) -> StepResult:
    metadata = checkpoint.metadata
    return {
        "run_id": metadata.run_id,
        "splits": metadata.split_counts,
        "synthetic_images": metadata.synthetic_image_count,
        "steps": checkpoint.step + metadata.earlier_steps,
        "scores": metadata.scores.get("test"),
    }
