"""Replacement of a command's earlier outputs, so that none goes stale and no user's edit is lost."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from syn2real.console import print_message
from syn2real.datasets.formats.parsing import wrap_parse_errors
from syn2real.errors import InputError
from syn2real.files import (
    MANIFEST_PREFIX,
    check_format_version,
    hash_file,
    mark_output_directory,
    read_json,
    write_json,
)

DIGESTS_FORMAT_VERSION = 1

type Digests = dict[str, list[str]]  # relative name -> the digests of the contents that the command wrote there


@contextmanager
def stage_outputs(directory: Path, job_name: str, output_names: Sequence[str]) -> Iterator[Path]:
    """Yield an empty directory. If the block succeeds, its files replace the job's earlier outputs.

    Args:
        directory: The output directory, which the caller has locked.
        job_name: Names the file that records the outputs' digests.
        output_names: The files and directories that the job may write.

    Raises:
        InputError: An earlier output was edited. This is checked before the block runs.
    """
    digests_path = directory / f"{MANIFEST_PREFIX}{job_name}-digests.json"
    digests = _read_digests(digests_path)
    for name in digests:
        if _is_foreign(directory, name, digests):
            raise InputError(
                f"{directory / name}: was edited after {job_name} wrote it; rename it, or choose another --out"
            )
    staging_directory = directory / f"{MANIFEST_PREFIX}{job_name}-staging"
    shutil.rmtree(staging_directory, ignore_errors=True)  # left by a killed process
    staging_directory.mkdir()
    try:
        yield staging_directory
        new_digests = {
            name: [hash_file(staging_directory / name)] for name in _list_outputs(staging_directory, output_names)
        }
        existing_names = _list_outputs(directory, output_names)
        # Earlier releases recorded no digests. Otherwise an unrecorded file is the user's, and stays where it is.
        old_names = [
            name for name in existing_names if name in digests or name in new_digests or not digests_path.exists()
        ]
        all_digests = {name: digests.get(name, []) + new_digests.get(name, []) for name in digests | new_digests}
        _move_to_backup(directory, [name for name in old_names if _is_foreign(directory, name, all_digests)])
        _write_digests(digests_path, all_digests)  # so that an interruption is not mistaken for an edit
        for name in set(old_names) - set(new_digests):
            _remove_file(directory, name)
        for name in new_digests:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (staging_directory / name).replace(directory / name)
        _write_digests(digests_path, new_digests)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _read_digests(path: Path) -> Digests:
    if not path.exists():
        return {}
    with wrap_parse_errors(path):
        content = read_json(path)
        check_format_version(path, content["format"], DIGESTS_FORMAT_VERSION)
        return content["digests"]


def _write_digests(path: Path, digests: Digests) -> None:
    write_json(path, {"format": DIGESTS_FORMAT_VERSION, "digests": digests})


def _list_outputs(directory: Path, output_names: Sequence[str]) -> list[str]:
    paths = (path for name in output_names for path in (directory / name, *sorted((directory / name).rglob("*"))))
    return [path.relative_to(directory).as_posix() for path in paths if path.is_file()]


def _is_foreign(directory: Path, name: str, digests: Digests) -> bool:
    """Return whether a file exists with contents that the command is not known to have written."""
    return (directory / name).is_file() and hash_file(directory / name) not in digests.get(name, [])


def _move_to_backup(directory: Path, names: list[str]) -> None:
    if names:
        backup = next(path for index in count(1) if not (path := directory / f"previous-{index}").exists())
        mark_output_directory(backup)
        for name in names:
            (backup / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).replace(backup / name)
        print_message(f"Earlier results that may have been edited were moved to {backup}")


def _remove_file(directory: Path, name: str) -> None:
    (directory / name).unlink(missing_ok=True)
    with suppress(OSError):  # stops at the first directory that is not empty
        for parent in Path(name).parents[:-1]:
            (directory / parent).rmdir()
