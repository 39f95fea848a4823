"""Maintenance of an SQLite MLflow store: atomic creation, schema upgrades, and artifact URI repair after a move."""

import shutil
import sqlite3
import subprocess
import sys
import tempfile
import zlib
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import mlflow

from syn2real.console import print_message
from syn2real.errors import InputError, format_error
from syn2real.files import write_atomically

MLFLOW_VERSION_HASH = zlib.crc32(mlflow.__version__.encode()) >> 1  # 31 bits, to fit SQLite's signed `user_version`
SET_VERSION_SQL = f"PRAGMA user_version = {MLFLOW_VERSION_HASH}"
SELECT_REVISION_SQL = "SELECT version_num FROM alembic_version"
SELECT_LOCAL_EXPERIMENTS_SQL = """
    SELECT experiment_id, artifact_location FROM experiments
    WHERE artifact_location LIKE 'file:%' OR artifact_location LIKE '/%'
"""
# The tables and columns in which MLflow stores absolute artifact URIs.
ARTIFACT_URI_COLUMNS = [
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
]


def get_database_uri(database_path: Path) -> str:
    """Return the percent-encoded `sqlite:///` URI of a database.

    Args:
        database_path: The SQLite file, which need not exist.
    """
    return f"sqlite:///{quote(database_path.as_posix(), safe='/:')}"


def create_database(database_path: Path) -> None:
    """Create an empty store atomically: initialization takes seconds, and MLflow cannot resume an interrupted one.

    Args:
        database_path: The SQLite file to write.
    """
    # MLflow initializes each URI only once per process, so every call needs a unique path.
    with tempfile.TemporaryDirectory() as temporary_directory, write_atomically(database_path) as temporary_path:
        initialized_path = Path(temporary_directory, database_path.name)
        mlflow.MlflowClient(get_database_uri(initialized_path)).search_experiments(max_results=1)
        _execute_scalar(initialized_path, SET_VERSION_SQL)
        shutil.copyfile(initialized_path, temporary_path)


def upgrade_schema(database_path: Path) -> None:
    """Migrate the schema, once per MLflow version. MLflow alone would reject an old store or migrate its only copy.

    Args:
        database_path: The SQLite file. If its schema changes, the original is kept as `NAME.REVISION`.

    Raises:
        InputError: The migration failed. The file is unchanged.
    """
    if _execute_scalar(database_path, "PRAGMA user_version") == MLFLOW_VERSION_HASH:
        return
    revision = _execute_scalar(database_path, SELECT_REVISION_SQL)
    with tempfile.TemporaryDirectory() as temporary_directory:
        migrated_path = Path(temporary_directory, database_path.name)
        _copy_database(database_path, migrated_path)
        command = [sys.executable, "-m", "mlflow", "db", "upgrade", get_database_uri(migrated_path)]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            cause = format_error(result.stderr.strip().rpartition("\n")[2])
            raise InputError(
                f"{database_path}: cannot upgrade its schema; if a newer MLflow wrote it, install that ({cause})"
            )
        if _execute_scalar(migrated_path, SELECT_REVISION_SQL) != revision:
            backup_path = database_path.with_name(f"{database_path.name}.{revision}")
            _copy_database(database_path, backup_path)
            _copy_database(migrated_path, database_path)
            print_message(f"Upgraded {database_path} for MLflow {mlflow.__version__}. The backup is {backup_path.name}")
    _execute_scalar(database_path, SET_VERSION_SQL)


def repair_artifact_uris(database_path: Path) -> None:
    """Rewrite the absolute artifact URIs of a store that was moved or copied.

    Args:
        database_path: The SQLite file. An experiment is updated only if its runs' artifacts are next to this file.
    """
    with closing(sqlite3.connect(database_path, timeout=60)) as connection, connection:
        for experiment_id, stored_uri in connection.execute(SELECT_LOCAL_EXPERIMENTS_SQL).fetchall():
            directory = database_path.parent / stored_uri.rpartition("/")[2]
            runs = connection.execute("SELECT run_uuid FROM runs WHERE experiment_id = ?", [experiment_id]).fetchall()
            has_moved = stored_uri not in (directory.as_uri(), str(directory))
            if has_moved and any((directory / run_id).is_dir() for (run_id,) in runs):
                for table, column in ARTIFACT_URI_COLUMNS:
                    connection.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                        f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                        {"old": stored_uri, "new": directory.as_uri()},
                    )


def _execute_scalar(database_path: Path, statement: str) -> object:
    with closing(sqlite3.connect(database_path, timeout=60)) as connection:
        return (connection.execute(statement).fetchone() or [None])[0]


def _copy_database(source_path: Path, target_path: Path) -> None:
    """Copy in one transaction, which is safe while other processes have either database open."""
    with (
        closing(sqlite3.connect(source_path, timeout=60)) as source,
        closing(sqlite3.connect(target_path, timeout=60)) as target,
    ):
        source.backup(target)
