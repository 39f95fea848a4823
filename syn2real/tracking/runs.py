"""MLflow runs that are bound to an output directory, so that repeating a command resumes the same run."""

import shutil
import subprocess
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from mlflow import MlflowClient
from mlflow.entities import Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.tracking.context.default_context import DefaultRunContext

from syn2real.files import hash_file, hash_value, read_json, write_json
from syn2real.tracking.logger import DiskBufferedLogger
from syn2real.tracking.store import create_client, get_or_create_experiment, wrap_store_errors
from syn2real.visualization.images import add_caption

RUN_FORMAT_VERSION = 2  # versions the names of parameters, tags and metrics
PARENT_RUN_TAG = "mlflow.parentRunId"
DESCRIPTION_TAG = "mlflow.note.content"
IDEMPOTENCY_TAG = "ticket"  # also a key of the run state file
VERSIONED_LIBRARIES = ("syn2real", "torch", "torchvision", "lightning", "diffusers", "timm")


@dataclass
class Run:
    """An active MLflow run, created by `track_run`.

    Attributes:
        client: Client of the run's store.
        id: MLflow run id.
        logger: Buffer for metrics and images, which can also be passed to a Lightning `Trainer`.
    """

    client: MlflowClient
    id: str
    logger: DiskBufferedLogger

    def log_metrics(self, prefix: str, metrics: Mapping[str, float], step: int = 0) -> None:
        """Log scalar metrics through the disk buffer.

        Args:
            prefix: Each metric is logged as `prefix/name`.
            metrics: Values by name.
            step: Training step. Leave it at 0 for final metrics: MLflow draws bar charts only for those.
        """
        self.logger.log_metrics({f"{prefix}/{name}": value for name, value in metrics.items()}, step)

    def log_image(self, key: str, image: np.ndarray, step: int, caption: str) -> None:
        """Log an image through the disk buffer, at its step and at step 0, on which MLflow's chart opens.

        Args:
            key: Name of the image series in MLflow.
            image: uint8 array of shape (H, W, 3).
            step: Training step.
            caption: Drawn above the image, after the step.
        """
        captioned = add_caption(image, f"Step {step}. {caption}")
        for chart_step in (step, 0):
            self.logger.log_image(key, captioned, chart_step)

    def link_run(self, text: str, run_id: str) -> None:
        """Add a link to another run to this run's description.

        Args:
            text: Text before the link.
            run_id: Link target. Ignored if it is deleted or not in this store.
        """
        if _is_active(self.client, run_id):
            url = f"#/experiments/{self.client.get_run(run_id).info.experiment_id}/runs/{run_id}"
            self.extend_description(f"{text} [{run_id}]({url})")

    def log_file(self, path: Path) -> None:
        """Upload an artifact immediately, without buffering.

        Args:
            path: File to store under its base name.
        """
        self.client.log_artifact(self.id, str(path))

    def show_image(self, path: Path, caption: str) -> None:
        """Upload an image, and show it on the run's first page. MLflow's image chart lists the parameters above it.

        Args:
            path: A PNG file.
            caption: Markdown, shown above it.
        """
        self.log_file(path)
        self.extend_description(f"{caption}\n\n![{path.stem}](get-artifact?path={path.name}&run_uuid={self.id})")

    def extend_description(self, paragraph: str) -> None:
        """Add to the text at the top of the run's page. A user's own text is kept, and a repeat adds nothing.

        Args:
            paragraph: Markdown.
        """
        if paragraph not in (description := self.client.get_run(self.id).data.tags.get(DESCRIPTION_TAG, "")):
            self.client.set_tag(self.id, DESCRIPTION_TAG, f"{description}\n\n{paragraph}".strip())

    def log_config(self, config: dict[str, Any]) -> None:
        """Upload the artifact config.yaml.

        Args:
            config: Nested, YAML-serializable settings.
        """
        self.client.log_dict(self.id, config, "config.yaml")

    def attach_child_run(self, run_id: str, name: str, tags: Mapping[str, str]) -> None:
        """Make an existing run a child of this run.

        Args:
            run_id: The child. Ignored if it is deleted or not in this store.
            name: New run name of the child.
            tags: Additional tags to set on the child.
        """
        if _is_active(self.client, run_id):
            all_tags = {**tags, PARENT_RUN_TAG: self.id, "mlflow.runName": name}
            self.client.log_batch(run_id, tags=[RunTag(key, value) for key, value in all_tags.items()])

    def detach_stale_runs(self, tag: str, current_values: Container[str]) -> None:
        """Remove stale children from this run's charts. They stay in the experiment, tagged `kind=superseded`.

        Args:
            tag: Tag that identifies a child. Children without it stay attached.
            current_values: Values of `tag` whose children stay attached.
        """
        experiment_id = self.client.get_run(self.id).info.experiment_id
        search_filter = f"tags.`{PARENT_RUN_TAG}` = '{self.id}'"
        for child in self.client.search_runs([experiment_id], search_filter, max_results=50_000):
            if tag in child.data.tags and child.data.tags[tag] not in current_values:
                if child.info.status == "RUNNING":  # its process was killed, and it will never be resumed
                    self.client.set_terminated(child.info.run_id, "KILLED")
                self.client.delete_tag(child.info.run_id, PARENT_RUN_TAG)
                self.client.set_tag(child.info.run_id, "kind", "superseded")


@contextmanager
def track_run(
    run_state_path: Path, name: str, experiment: str, params: Mapping[str, Any], parent_run_id: str | None = None
) -> Iterator[Run]:
    """Start or resume a run, and on exit mark it FINISHED, FAILED or KILLED.

    Args:
        run_state_path: JSON file that stores the run id. The caller must hold the lock on its directory, which
            guarantees that no other process is using the stored run.
        name: Name of a new run.
        experiment: Experiment name, which is created if necessary.
        params: MLflow parameters. If they or `experiment` differ from the stored run's, a new run is created, so a
            run's parameters are always accurate.
        parent_run_id: Parent of a new run.
    """
    client = create_client()
    logger = DiskBufferedLogger(run_state_path.with_name(f"{run_state_path.stem}-outbox"))
    with wrap_store_errors():
        run_id = _start_or_resume_run(client, run_state_path, logger, name, experiment, params, parent_run_id)
        run = Run(client, run_id, logger)
        try:
            with logger.flush_in_background(client, run.id):
                yield run
        except BaseException as error:
            with suppress(MlflowException, OSError):  # must not mask the original exception
                _end_run(run, "FAILED" if isinstance(error, Exception) else "KILLED")
            raise
        _end_run(run, "FINISHED")


def get_version_tags() -> dict[str, str]:
    """Return library versions, the git commit, and a source digest that also covers uncommitted or non-git code."""
    package_directory = Path(__file__).parents[1]
    tags = {f"version.{library}": version(library) for library in VERSIONED_LIBRARIES}
    tags["code_digest"] = hash_value([hash_file(path) for path in sorted(package_directory.rglob("*.py"))])
    if (package_directory.parent / ".git").exists() and shutil.which("git"):
        result = subprocess.run(["git", "rev-parse", "HEAD"], cwd=package_directory, capture_output=True, text=True)
        tags |= {"mlflow.source.git.commit": result.stdout.strip()} if result.returncode == 0 else {}
    return tags


def _start_or_resume_run(
    client: MlflowClient,
    run_state_path: Path,
    logger: DiskBufferedLogger,
    name: str,
    experiment: str,
    params: Mapping[str, Any],
    parent_run_id: str | None,
) -> str:
    params_digest = hash_value([experiment, dict(params)])
    run_state = read_json(run_state_path) if run_state_path.exists() else {}
    run_id = run_state.get(params_digest)
    if run_id is None or not _is_active(client, run_id):
        if run_id is None:  # the buffered entries belong to a run with other parameters
            shutil.rmtree(logger.directory, ignore_errors=True)
        for orphaned_run_id in _find_orphaned_runs(client, run_state):
            client.set_terminated(orphaned_run_id, "KILLED")
        # The key is written first, so the run can be found if this process is killed right after `create_run`.
        idempotency_key = uuid4().hex
        write_json(run_state_path, {IDEMPOTENCY_TAG: idempotency_key})
        tags = get_version_tags() | {IDEMPOTENCY_TAG: idempotency_key, "format": str(RUN_FORMAT_VERSION)}
        tags |= DefaultRunContext().tags()  # the user and the program
        if parent_run_id:
            tags[PARENT_RUN_TAG] = parent_run_id
        run_id = client.create_run(get_or_create_experiment(client, experiment), tags=tags, run_name=name).info.run_id
        client.log_batch(run_id, params=[Param(key, str(value)) for key, value in params.items()])
        write_json(run_state_path, {params_digest: run_id})
    client.update_run(run_id, "RUNNING")
    return run_id


def _find_orphaned_runs(client: MlflowClient, run_state: dict[str, str]) -> list[str]:
    """Return the ids of the runs in `run_state` that a killed process left in status RUNNING."""
    if IDEMPOTENCY_TAG in run_state:
        experiment_ids = [experiment.experiment_id for experiment in client.search_experiments()]
        runs = list(client.search_runs(experiment_ids, f"tags.{IDEMPOTENCY_TAG} = '{run_state[IDEMPOTENCY_TAG]}'"))
    else:
        runs = [client.get_run(run_id) for run_id in run_state.values() if _is_active(client, run_id)]
    return [run.info.run_id for run in runs if run.info.status == "RUNNING"]


def _end_run(run: Run, status: str) -> None:
    run.logger.flush(run.client, run.id)
    shutil.rmtree(run.logger.directory, ignore_errors=True)
    run.client.set_terminated(run.id, status)


def _is_active(client: MlflowClient, run_id: str) -> bool:
    """Return whether the run exists in this store and is not deleted."""
    try:
        return client.get_run(run_id).info.lifecycle_stage == "active"
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return False
