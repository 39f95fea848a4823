"""File system helpers: hashing, checked reads, atomic writes and output directory locks."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from syn2real.errors import InputError, format_error

MANIFEST_PREFIX = ".syn2real-"  # followed by a job's name, in the directory that the job wrote to
IGNORED_DIRECTORIES = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "mlruns")
SKIP_REASONS = ("hidden", "a system or tool directory", "a link to a listed directory", "written by syn2real")
HIDDEN_SKIP_REASON, SYSTEM_SKIP_REASON, LINK_SKIP_REASON, OUTPUT_SKIP_REASON = SKIP_REASONS
DATASET_JOBS = ("prepare", "generate", "label", "site")
# Job name -> the entries it writes that could be mistaken for input. Anything else in its directory is the user's.
OUTPUT_PATTERNS = {
    **dict.fromkeys(
        DATASET_JOBS, ("annotations.json", "images", "summary", "preview.png", "suspects.csv", "detectability.*")
    ),
    "predict": ("contacts.*", "files.csv", "masks.json", "images.json", "pictures", "frames"),
    "evaluate": ("scores.json", "*_curve.png", "overlays.png", "samples.png", "nearest.png", "real.png"),
    "export": ("coco.zip",),
    "export-yolo": ("yolo.zip",),
    "study": ("steps", "results.csv", "label_curve.png"),
    "train": ("*",),
    "pictures": ("*",),
}
MAX_TEXT_BYTES = 1_000_000_000  # twice the size of the COCO benchmark's largest annotation file
DIGEST_LENGTH = 20  # hexadecimal digits of SHA-256
PathLike = str | Path


def hash_file(path: Path) -> str:
    """Return the truncated SHA-256 digest of a file.

    Args:
        path: The file. Only its contents affect the digest.
    """
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]


def hash_value(value: Any) -> str:
    """Return the truncated SHA-256 digest of a value.

    Args:
        value: Any JSON-serializable value. The order of dictionary keys does not affect the digest.
    """
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:DIGEST_LENGTH]


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read a text file, raising `InputError` if it cannot be opened or decoded.

    Args:
        path: A UTF-8 file, with or without a byte order mark.
        max_bytes: The largest size accepted.
    """
    try:
        if (size := path.stat().st_size) > max_bytes:
            raise InputError(f"{path}: its {size:,} bytes are over the limit of {max_bytes:,}")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if "\0" in text:  # UTF-16 without a byte order mark is valid UTF-8
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8")
    return text


def read_json(path: Path) -> Any:
    """Parse a JSON file, raising `InputError` if it is unreadable or invalid.

    Args:
        path: A UTF-8 file, with or without a byte order mark.
    """
    try:
        return json.loads(read_text(path), object_pairs_hook=build_json_object)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {format_error(error)}") from None


def build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that raises `ValueError` where `json` would drop the first value of a repeated key.

    Args:
        pairs: The object's keys and values.
    """
    values = dict(pairs)
    for key, value in pairs if len(values) < len(pairs) else []:
        if values[key] != value:
            raise ValueError(f"the key {key} is repeated")
    return values


def check_format_version(path: Path, version: int, max_version: int) -> None:
    """Raise `InputError` if a file was written in a newer format than this release supports.

    Args:
        path: The file to name in the error.
        version: The format version recorded in the file.
        max_version: The newest supported version.
    """
    if version > max_version:
        raise InputError(f"{path}: format {version} is newer than this release reads ({max_version}); upgrade syn2real")


@contextmanager
def add_filename_to_errors(path: Path) -> Iterator[None]:
    """Set `filename` on an `OSError` that lacks it, as the error of a write to a full disk does.

    Args:
        path: The file that the block writes.
    """
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds.

    Args:
        path: The destination. Its parent directories are created.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # A name near the limit of 255 bytes leaves no room for a prefix and a suffix.
    temporary_path = path.with_name(
        f".{path.name if len(os.fsencode(path.name)) < 240 else hash_value(path.name)}.part"
    )
    try:
        with add_filename_to_errors(path):
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())  # otherwise a power failure could persist the rename but not the data
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    """Write a JSON file atomically.

    Args:
        path: The destination. Its parent directories are created.
        value: Any JSON-serializable value.
    """
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value), encoding="utf-8")


def to_paths(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """Normalize an argument to a list of `Path`.

    Args:
        paths: One path or a sequence of paths.
    """
    return [Path(path) for path in ([paths] if isinstance(paths, str | Path) else paths)]


def walk_files(directory: Path) -> Iterator[tuple[Path, str]]:
    """Yield each entry below a directory with the reason for skipping it, or "". The order is deterministic.

    A directory is yielded, in place of its contents, only if it is skipped or unreadable.

    Args:
        directory: The root. Symbolic links are followed. Hidden entries, `IGNORED_DIRECTORIES` and syn2real's outputs
            are skipped, except for a dataset or a directory of images that is the root itself.
    """
    visited, pending = set(), [directory]
    while pending:
        parent = pending.pop()
        if parent.resolve() in visited:
            yield parent, LINK_SKIP_REASON
            continue
        visited.add(parent.resolve())
        try:
            paths = sorted(parent.iterdir())
        except OSError:
            yield parent, ""
            continue
        names, subdirectories = {path.name for path in paths}, []
        output_patterns = [
            pattern
            for job_name, patterns in OUTPUT_PATTERNS.items()
            if names & {f"{MANIFEST_PREFIX}{job_name}", f"{MANIFEST_PREFIX}{job_name}.json"}
            if parent != directory or job_name not in (*DATASET_JOBS, "pictures")
            for pattern in patterns
        ]
        for path in paths:
            if path.name.startswith("."):
                yield path, HIDDEN_SKIP_REASON
            elif path.name in IGNORED_DIRECTORIES:
                yield path, SYSTEM_SKIP_REASON
            elif any(fnmatchcase(path.name, pattern) for pattern in output_patterns):
                yield path, OUTPUT_SKIP_REASON
            elif path.is_dir():
                subdirectories.append(path)
            else:
                yield path, ""
        pending += reversed(subdirectories)


def list_files(directory: Path) -> list[Path]:
    """List the regular files that `walk_files` does not skip.

    Args:
        directory: The root.
    """
    return [path for path, skip_reason in walk_files(directory) if not skip_reason and path.is_file()]


def mark_output_directory(directory: Path) -> Path:
    """Add a marker file, so that `walk_files` on a parent does not return the figures here as sonar images.

    Args:
        directory: Created if missing, and returned.
    """
    directory.mkdir(parents=True, exist_ok=True)
    (directory / f"{MANIFEST_PREFIX}pictures").touch()
    return directory


@contextmanager
def lock_output_directory(
    directory: Path,
    job_name: str,
    identity: dict[str, Any],
    output_paths: Sequence[Path],
    legacy_defaults: dict[str, Any] | None = None,
) -> Iterator[None]:
    """Lock a directory for one job, and record the job's identity in a manifest.

    Args:
        directory: The output directory, created if missing.
        job_name: Names the manifest and lock files.
        identity: The JSON-serializable inputs and settings that determine the outputs.
        output_paths: The job's outputs. They may already exist only if the manifest has an equal `identity`.
        legacy_defaults: Values to assume for keys of `identity` that the manifests of earlier releases lack.

    Raises:
        InputError: Another job holds the lock, or the existing outputs are not this job's.
    """
    directory.mkdir(parents=True, exist_ok=True)
    manifest_path = directory / f"{MANIFEST_PREFIX}{job_name}.json"
    identity = json.loads(json.dumps(identity))  # converts tuples to lists, as in the stored manifest
    try:
        lock = FileLock(manifest_path.with_suffix(".lock")).acquire(timeout=0)
    except Timeout:
        raise InputError(f"{directory}: another syn2real job is writing here") from None
    with lock:
        existing_path = next((path for path in output_paths if path.exists()), None)
        if existing_path and not manifest_path.exists():
            raise InputError(
                f"{existing_path}: already exists and was not created by this command; choose another --out"
            )
        if existing_path:
            defaults = {key: value for key, value in (legacy_defaults or {}).items() if key in identity}
            stored_identity = defaults | read_json(manifest_path)
            changed_keys = [key for key in stored_identity | identity if stored_identity.get(key) != identity.get(key)]
            if changed_keys:
                raise InputError(
                    f"{directory}: contains results created with a different {', '.join(changed_keys)}; "
                    "choose another --out, or delete it"
                )
        write_json(manifest_path, identity)
        try:
            yield
        except InputError:
            # A refused job must not claim files that the user later saves under its outputs' names.
            if not any(path.exists() for path in output_paths):
                manifest_path.unlink(missing_ok=True)
            raise
