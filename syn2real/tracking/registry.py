"""Registration of checkpoints in the MLflow model registry, and loading by path or `models:/` URI."""

import re
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import mlflow
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from syn2real.config import ModelKind
from syn2real.errors import InputError
from syn2real.files import PathLike, hash_file
from syn2real.tracking.packaging import save_mlflow_model
from syn2real.tracking.ranking import find_reason_to_keep
from syn2real.tracking.redaction import redact_passwords
from syn2real.tracking.runs import Run
from syn2real.tracking.store import (
    create_client,
    format_store_error,
    get_local_store_directory,
    has_store,
    lock_store,
    wrap_store_errors,
)
from syn2real.training.checkpoints import Checkpoint

TAGGED_METRICS = ("box_ap", "box_ap50", "mask_ap50", "derived_mask_ap50", "pd_1", "loss", "kid")
MODEL_DESCRIPTIONS = {
    "detector": "Detects objects in sonar images. The input is one uint8 image, H x W or H x W x 3.",
    "generator": "Generates synthetic sonar images, one for each seed.",
}


def register_checkpoint(run: Run, name: str, checkpoint_path: Path, aliases: tuple[str, ...], description: str) -> str:
    """Register a checkpoint as an MLflow model. Registering identical content again reuses its version.

    Args:
        run: Run that stores the model as an artifact.
        name: Registered model name, which is created if necessary.
        checkpoint_path: The .ckpt file.
        aliases: Of `best` and `last`, those that it may take from an earlier version.
        description: What it was trained on.

    Returns:
        A message with its URI, the aliases that it has, and why it lacks the others.
    """
    checkpoint, taken_aliases, notes = Checkpoint.read(checkpoint_path, None), [], []

    @cache
    def download_version(number: str) -> Checkpoint:
        return _download_checkpoint(run.client, f"models:/{name}/{number}", name, None, number, None)

    with lock_store():
        version = _get_or_create_version(run, name, checkpoint, checkpoint_path, description)
        versions_by_alias = run.client.get_registered_model(name).aliases
        for alias in aliases:
            incumbent = str(versions_by_alias.get(alias, version))
            if incumbent != version and (
                reason := _compare_versions(alias, partial(download_version, incumbent), checkpoint)
            ):
                notes.append(f"Alias {alias} stays on version {incumbent}, which {reason}")
            else:
                run.client.set_registered_model_alias(name, alias, version)
                taken_aliases.append(alias)
    suffix = f", with alias{'es' * (len(taken_aliases) > 1)} {' and '.join(taken_aliases)}" if taken_aliases else ""
    return "\n".join([f"Registered {checkpoint_path} as models:/{name}/{version}{suffix}", *notes])


def load_checkpoint(model: PathLike, kind: ModelKind | None) -> Checkpoint:
    """Read a checkpoint from a file or from the registry.

    Args:
        model: A file path, `models:/NAME@ALIAS` or `models:/NAME/VERSION`.
        kind: Required model kind, or None to accept any.

    Raises:
        InputError: The model is missing, is of another kind, or does not match its registered digest.
    """
    if not str(model).startswith("models:"):
        return Checkpoint.read(Path(model), kind)
    uri_match = re.fullmatch(r"models:/([^/@]+)(?:@([^/@]+)|/(\d+))", str(model))
    if not uri_match:
        raise InputError(f"{model}: expected models:/NAME@ALIAS or models:/NAME/VERSION")
    if not has_store():
        raise InputError(
            f"{model}: {get_local_store_directory()} contains no models; train one, or set MLFLOW_TRACKING_URI"
        )
    client, (name, alias, number) = create_client(), uri_match.groups()
    with wrap_store_errors():
        return _download_checkpoint(client, str(model), name, alias, number, kind)


def _download_checkpoint(
    client: MlflowClient, uri: str, name: str, alias: str | None, number: str, kind: ModelKind | None
) -> Checkpoint:
    with tempfile.TemporaryDirectory() as temporary_directory:
        try:
            version = (
                client.get_model_version_by_alias(name, alias) if alias else client.get_model_version(name, number)
            )
            directory = Path(mlflow.artifacts.download_artifacts(version.source, dst_path=temporary_directory))
        except (MlflowException, OSError) as error:
            raise InputError(f"{uri}: {format_store_error(error)}") from None
        path, source = next(directory.rglob("*.ckpt"), None), redact_passwords(str(version.source))
        if path is None:
            raise InputError(f"{uri}: there is no checkpoint at {source}")
        if version.tags.get("digest", digest := hash_file(path)) != digest:
            raise InputError(f"{uri}: the file at {source} does not match its registered digest")
        return Checkpoint.read(path, kind, display_name=uri)


def _compare_versions(alias: str, download_incumbent: Callable[[], Checkpoint], candidate: Checkpoint) -> str | None:
    """Return why an alias stays on its version, or None if it moves."""
    if alias != "best" and not candidate.is_smoke:
        return None
    try:
        incumbent = download_incumbent()
    except InputError as error:
        return f"cannot be read ({error})"
    return find_reason_to_keep(alias, incumbent, candidate)


def _get_or_create_version(run: Run, name: str, checkpoint: Checkpoint, checkpoint_path: Path, description: str) -> str:
    client, digest = run.client, hash_file(checkpoint_path)
    try:
        client.create_registered_model(name, description=MODEL_DESCRIPTIONS[checkpoint.metadata.kind])
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    if existing_versions := client.search_model_versions(f"name = '{name}' and tags.digest = '{digest}'"):
        return str(existing_versions[0].version)
    # A version only references its artifact directory, so the directory is content-addressed and never overwritten.
    artifact_directory = f"checkpoints/{digest}"
    source = f"{client.get_run(run.id).info.artifact_uri}/{artifact_directory}"
    if not client.search_model_versions(f"run_id = '{run.id}' and tags.digest = '{digest}'"):
        with tempfile.TemporaryDirectory() as temporary_directory:
            save_mlflow_model(checkpoint, checkpoint_path, model_directory := Path(temporary_directory, "model"))
            client.log_artifacts(run.id, str(model_directory), artifact_directory)
    scores_by_name = {
        f"{split}/{metric}": f"{value:.4g}"
        for split, scores in checkpoint.metadata.scores.items()
        for metric, value in scores["metrics"].items()
        if metric in TAGGED_METRICS
    }
    tags = {"digest": digest, "step": checkpoint.step} | scores_by_name
    description = f"{description}\n\n{', '.join(f'{key} {value}' for key, value in scores_by_name.items())}".strip()
    return str(client.create_model_version(name, source, run.id, tags=tags, description=description).version)
