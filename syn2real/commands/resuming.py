"""What `train --resume` takes from its checkpoint, and which changes it accepts."""

from collections.abc import Callable
from pathlib import Path

from syn2real.config import Settings, flatten_mapping
from syn2real.config_loading import apply_overrides, read_yaml
from syn2real.console import print_message
from syn2real.errors import InputError
from syn2real.training.checkpoints import Checkpoint, CheckpointMetadata

# Settings that do not affect the weights, or that only extend training.
CHANGEABLE_ON_RESUME = (
    "steps",
    "epochs",
    "name",
    "sampler",
    "ddim_steps",
    "false_alarms_per_scene",
    "threshold",
    "look_once",
    "simulated_scenes",
    "metres_per_px",
    "val_check_interval",
    "early_stopping_patience",
    "callbacks",
)
RESUME_HINTS = {"dataset": " (give the original as --data)", "mix": " (give the original as --mix)"}


def restore_settings(checkpoint: Checkpoint, config: Path, load_settings_for: Callable[..., Settings]) -> Settings:
    """Return the checkpoint's settings, overridden by the options and by later edits of the experiment file.

    A finished model whose length is not changed trains for as long again.

    Args:
        checkpoint: The checkpoint to resume.
        config: The experiment file.
        load_settings_for: As for `train_model`.
    """
    metadata = checkpoint.metadata
    edits = {
        name: value
        for name, value in flatten_mapping(read_yaml(config)).items()
        if name not in metadata.file_settings or metadata.file_settings[name] != value
    }
    stored = {"model": metadata.kind} | metadata.settings | metadata.other_settings
    epochs = stored[f"{metadata.kind}.epochs"]
    name = f"{metadata.kind}.{'epochs' if epochs else 'steps'}"
    if checkpoint.is_finished:
        stored[name] *= 2
    settings = load_settings_for(file_values=apply_overrides(stored, edits))
    if checkpoint.is_finished and settings.to_flat_dict()[name] == stored[name]:
        print_message(f"{checkpoint.name} had finished, so it continues to --{name} {stored[name]}")
    return settings


def restore_data(checkpoint: Checkpoint, sources: list[Path], mix: list[Path]) -> tuple[list[Path], list[Path]]:
    """Return the real data and the mix, each from the checkpoint unless it was given.

    Args:
        checkpoint: The checkpoint to resume. One from before format 5 records neither.
        sources: The option `--data`.
        mix: The option `--mix`.
    """
    metadata = checkpoint.metadata
    if sources and not metadata.split_counts:
        raise InputError(f"--data: {checkpoint.name} was trained with no labels; to add labelled data, use --init")
    stored_sources = [Path(metadata.data_directory)] if metadata.data_directory else []
    stored_mix = list(map(Path, metadata.mix_directories))
    missing = [
        f"its {option[2:]} was in {path}, which no longer exists; give its new location as {option}"
        for option, given, stored in (("--data", sources, stored_sources), ("--mix", mix, stored_mix))
        for path in stored
        if not given and not path.exists()
    ]
    if missing:
        raise InputError(f"{checkpoint.name}: {', and '.join(missing)}")
    return sources or stored_sources, mix or stored_mix


def check_resumable(checkpoint: Checkpoint, metadata: CheckpointMetadata) -> None:
    """Raise InputError unless a job only extends a checkpoint's training.

    Args:
        checkpoint: The checkpoint to resume.
        metadata: That of the new job.
    """
    identity, kind = metadata.identity, metadata.kind
    if mismatches := [
        f"{key} {stored_value}, not {identity.get(key)}{RESUME_HINTS.get(key, '')}"
        for key, stored_value in checkpoint.metadata.identity.items()
        if identity.get(key) != stored_value and key.rpartition(".")[2] not in CHANGEABLE_ON_RESUME
    ]:
        raise InputError(f"{checkpoint.name}: was trained with {'; '.join(mismatches)}")
    if checkpoint.step >= metadata.planned_steps:
        setting = "epochs" if metadata.settings[f"{kind}.epochs"] else "steps"
        raise InputError(f"{checkpoint.name}: has done {checkpoint.step} steps; raise --{kind}.{setting}")
