"""Access to the MLflow store and its UI. The store is `./mlruns` unless MLFLOW_TRACKING_URI is set."""

import logging
import os
import re
import socket
import sqlite3
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from urllib.parse import unquote

import mlflow
from filelock import FileLock
from mlflow.exceptions import MlflowException

from syn2real.config import UI_PORT
from syn2real.console import print_message
from syn2real.errors import InputError, format_error
from syn2real.tracking import sqlite
from syn2real.tracking.redaction import get_uri_password, redact_log_record, redact_passwords, reveals_password

UI_HOST = "127.0.0.1"  # loopback only, because the UI has no authentication

logging.getLogger("mlflow").setLevel(logging.WARNING)
logging.getLogger("alembic").setLevel(logging.WARNING)
logging.getLogger("urllib3").setLevel(logging.ERROR)  # it logs a warning for every retry while a server is down
for handler in logging.getLogger("mlflow").handlers:
    handler.addFilter(redact_log_record)


def get_configured_uri() -> str | None:
    """Return MLFLOW_TRACKING_URI, or None if it is unset or empty."""
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def get_local_store_directory() -> Path:
    """Return the absolute path of the default store, `./mlruns`."""
    return Path("mlruns").resolve()


def get_tracking_uri() -> str:
    """Return the configured URI, or that of the default store's SQLite database."""
    return get_configured_uri() or sqlite.get_database_uri(get_local_store_directory() / "mlflow.db")


def is_remote_store() -> bool:
    """Return whether the store is an HTTP tracking server."""
    return get_tracking_uri().startswith(("http://", "https://"))


def has_store() -> bool:
    """Return whether a store is configured or the default one exists, without creating it."""
    return bool(get_configured_uri()) or (get_local_store_directory() / "mlflow.db").exists()


def create_client() -> mlflow.MlflowClient:
    """Connect to the store. An SQLite store is first created, upgraded or repaired as necessary.

    Raises:
        InputError: The store is unreachable or invalid.
    """
    uri, database_path = get_tracking_uri(), _get_database_path()
    is_default_store = not get_configured_uri()
    # Otherwise part of the password would be parsed as the host, and be sent to DNS and quoted in errors.
    if is_remote_store() and re.search(r"[/?#\\\[\]\s]", get_uri_password(uri)):
        raise InputError("MLFLOW_TRACKING_URI: percent-encode the password, or set MLFLOW_TRACKING_PASSWORD instead")
    with wrap_store_errors():
        mlflow.set_tracking_uri(uri)  # the registry resolves artifacts through the global URI
    if is_default_store:
        # `set_tracking_uri` exports the variable, which later calls and child processes would treat as user-configured.
        os.environ.pop("MLFLOW_TRACKING_URI", None)
    with wrap_store_errors(), lock_store():
        return _connect_to_sqlite(uri, database_path) if database_path else _connect_to_store(uri)


def lock_store() -> AbstractContextManager:
    """Return an inter-process lock on an SQLite store, or a null context for any other store.

    Without it, concurrent database creation crashes and concurrent model registration conflicts.
    """
    database_path = _get_database_path()
    return FileLock(database_path.with_name(f".{database_path.name}.lock")) if database_path else nullcontext()


@contextmanager
def wrap_store_errors() -> Iterator[None]:
    """Convert MLflow and SQLite errors, and any other that reveals a password, to a redacted one-line `InputError`."""
    try:
        yield
    except Exception as error:
        if not (isinstance(error, MlflowException | sqlite3.Error) or reveals_password(error)):
            raise
        if isinstance(error, InputError):
            raise InputError(redact_passwords(str(error))) from None
        cause = format_store_error(error)
        raise InputError(f"{redact_passwords(get_tracking_uri())}: cannot use it as an MLflow store: {cause}") from None


def format_store_error(error: Exception) -> str:
    """Return a store's error as one line with no password, and with the remedy for a rejected host name.

    Args:
        error: An exception from MLflow or a library beneath it.
    """
    if "Invalid Host header" in str(error):
        return "the server rejects this host name; add it, with the port, to the server's --allowed-hosts"
    return format_error(redact_passwords(str(error)) or error)


def get_or_create_experiment(client: mlflow.MlflowClient, name: str) -> str:
    """Return the id of an active experiment, creating it if necessary.

    Args:
        client: Client of the store.
        name: Experiment name. A deleted experiment with this name is renamed.
    """
    with lock_store():
        experiment = client.get_experiment_by_name(name)
        if experiment and experiment.lifecycle_stage == "deleted":
            # A deleted experiment reserves its name indefinitely. Renaming frees the name and keeps it restorable.
            client.restore_experiment(experiment.experiment_id)
            client.rename_experiment(experiment.experiment_id, f"{name} (deleted {time.time():.3f})")
            client.delete_experiment(experiment.experiment_id)
        elif experiment:
            return experiment.experiment_id
        try:
            artifact_location = None if get_configured_uri() else (get_local_store_directory() / "artifacts").as_uri()
            return client.create_experiment(name, artifact_location)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
    return get_or_create_experiment(client, name)  # another process created it concurrently


def get_ui_url() -> str:
    """Return the tracking server's URL without credentials, or the default URL of the local UI."""
    if is_remote_store():
        return re.sub("//[^/]*@", "//", get_tracking_uri()).rstrip("/")
    return f"http://{UI_HOST}:{UI_PORT}"


def serve_ui(port: int) -> None:
    """Run the MLflow UI until it is interrupted. For a remote store, only print a message.

    Args:
        port: TCP port on the loopback interface.

    Raises:
        InputError: There is no store, the port is unavailable, or the server exits with an error.
    """
    uri = get_tracking_uri()
    if is_remote_store():
        print_message("MLFLOW_TRACKING_URI names a server, which has its own UI: open that URL in a browser")
        return
    if not has_store():
        raise InputError(
            f"{get_local_store_directory()}: contains no runs yet; start the UI in the directory where you trained"
        )
    try:
        socket.create_server((UI_HOST, port)).close()
    except OSError, OverflowError:
        raise InputError(f"--port: {port} is in use or not allowed; choose another") from None
    create_client()
    # MLflow's default view is for language models, and hides training runs.
    print_message(
        f"Open http://{UI_HOST}:{port} in a few seconds, and choose 'Model training' at the top left. Ctrl-C stops it."
    )
    # One worker without the job runner uses a sixth of the default memory.
    # The URI may contain a password, so it is passed in the environment and not on the command line.
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_BACKEND_STORE_URI": uri}
    options = ["--host", UI_HOST, "--port", str(port), "--workers", "1"]
    with subprocess.Popen([sys.executable, "-m", "mlflow", "server", *options], env=environment) as server:
        try:
            if server.wait():
                raise InputError(f"The MLflow server stopped with status {server.returncode}")
        finally:
            server.terminate()


def _get_database_path() -> Path | None:
    """Return the SQLite file of the store, or None if it has another backend."""
    path = get_tracking_uri().partition("sqlite:///")[2].partition("?")[0]
    return Path(unquote(path)).resolve() if path else None


def _connect_to_sqlite(uri: str, database_path: Path) -> mlflow.MlflowClient:
    # A pooled connection would outlive a file that was deleted, moved or upgraded.
    os.environ.setdefault("MLFLOW_SQLALCHEMYSTORE_POOLCLASS", "NullPool")
    if not database_path.exists():
        sqlite.create_database(database_path)
    if not get_configured_uri():  # a user-configured store may be shared with other MLflow versions
        sqlite.upgrade_schema(database_path)
    client = _connect_to_store(uri)
    sqlite.repair_artifact_uris(database_path)
    return client


def _connect_to_store(uri: str) -> mlflow.MlflowClient:
    client = mlflow.MlflowClient(uri, uri)
    client.search_experiments(max_results=1)  # verifies the connection
    return client
