"""`syn2real train`"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from syn2real.commands.generator_evaluation import SAMPLES_FILE
from syn2real.commands.prepare import load_real_dataset
from syn2real.commands.report import write_report
from syn2real.commands.resuming import restore_data, restore_settings
from syn2real.commands.train_detector import train_detector
from syn2real.commands.train_generator import train_generator
from syn2real.commands.training_job import TrainingJob
from syn2real.config import Settings, flatten_mapping
from syn2real.config_loading import get_stored_network, read_yaml
from syn2real.console import format_command, print_message
from syn2real.datasets.storage import open_synthetic_dataset
from syn2real.errors import InputError
from syn2real.files import PathLike, hash_value
from syn2real.models.loading import get_model_class
from syn2real.structures.scenes import SceneCollection
from syn2real.tracking.registry import load_checkpoint
from syn2real.training.checkpoints import IMPLIED_SETTINGS, Checkpoint
from syn2real.training.distributed import launch_distributed


def train_model(
    config: Path,
    load_settings_for: Callable[..., Settings],
    sources: list[Path],
    mix: list[Path],
    output_directory: PathLike | None,
    resume: PathLike | None,
    init: PathLike | None,
    device_count: int,
) -> Path:
    """Train and register the model that an experiment file describes, and return the path of its checkpoint.

    Args:
        config: The experiment file.
        load_settings_for: Returns the settings merged from it, and takes `default_network` and `file_values`.
        sources: The real data. By default that of `resume`, or else simulated.
        mix: Synthetic datasets, for a detector. By default those of `resume`.
        output_directory: By default, one under runs/ that is named after the other arguments.
        resume: A checkpoint or registry URI whose training continues.
        init: A checkpoint or registry URI that supplies the initial weights.
        device_count: Number of ranks.
    """
    settings = (
        load_settings_for(get_stored_network(Path(output_directory))) if output_directory else load_settings_for()
    )
    kind = settings.model
    if kind is None:
        raise InputError(f"{config}: must set `model: generator` or `model: detector`")
    if mix and kind == "generator":
        raise InputError("--mix: a generator is trained on real data alone")
    if resume and init:
        raise InputError("--init: cannot be combined with --resume, which already supplies the weights")
    get_model_class(settings, kind)  # reports an invalid class_path before the data is prepared
    with launch_distributed(device_count) as context:
        resumed, initial = (load_checkpoint(model, kind) if model else None for model in (resume, init))
        if resumed:
            settings = restore_settings(resumed, config, load_settings_for)
            sources, mix = restore_data(resumed, sources, mix)
        elif kind == "detector" and initial:
            settings = load_settings_for(initial.settings.detector.network)
        sources = sources or [Path("simulated")]
        synthetic = [open_synthetic_dataset(path) for path in mix]
        # No detector setting affects a generator, so its directory is named by those of the first release.
        named = load_settings_for("small") if kind == "generator" and not resumed else settings
        directory = Path(output_directory or _get_default_directory(config, named, sources + mix, resumed, initial))
        if resumed and not resumed.metadata.split_counts:  # a detector that had no labels
            dataset = SceneCollection(resumed.metadata.classes, [], directory)
        else:
            dataset, settings = load_real_dataset(sources, directory / "dataset", settings)
        options: dict[str, Any] = {
            "initial": initial,
            "context": context,
            "file_settings": flatten_mapping(read_yaml(config)),
        }
        return _run_job(TrainingJob(kind, settings, dataset, directory, synthetic, resumed, **options))


def _get_default_directory(
    config: Path, settings: Settings, inputs: list[Path], resumed: Checkpoint | None, initial: Checkpoint | None
) -> Path:
    # Settings added after release 0.1 are hashed only if changed, so that an earlier release's directory is found.
    values = {
        key: value for key, value in settings.get_result_settings().items() if IMPLIED_SETTINGS.get(key, ()) != value
    }
    if settings.model == "generator":
        values.pop("detector.use_range", None)
    hashed = [
        values,
        [str(path.resolve()) for path in inputs],
        resumed and resumed.id,
        *([initial.id] if initial else []),
    ]
    return Path("runs") / f"{config.stem}-{hash_value(hashed)[:8]}"


def _run_job(job: TrainingJob) -> Path:
    if job.kind == "generator":
        path = train_generator(job)
        next_command = format_command(
            "syn2real generate",
            "--model",
            path,
            "--data",
            job.dataset.directory,
            "--out",
            job.output_directory / "synthetic",
        )
        print_message(f"Generator: {path}\nSamples:   {job.directory / SAMPLES_FILE}")
    else:
        path = train_detector(job)
        next_command = format_command(
            "syn2real predict IMAGES", "--model", path, "--out", job.output_directory / "contacts"
        )
        print_message(f"Detector: {path}\nReport:   {write_report(job.output_directory)}")
    print_message(f"Next: {next_command}\n      syn2real ui")
    return path
