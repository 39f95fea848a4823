"""Extracts zip files, such as the exports of annotation tools, so that they can be read as directories."""

import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from syn2real.errors import InputError, format_error

MAX_ARCHIVE_BYTES = 50_000_000_000  # uncompressed
MAX_ARCHIVE_MEMBERS = 1_000_000
MAX_COMPRESSION_RATIO = 200  # of a whole archive; sonar images compress by less than 10
RATIO_EXEMPT_BYTES = 50_000_000  # an archive that is smaller than this, uncompressed, may have any ratio
UTF8_NAME_FLAG, UNIX_SYSTEM = 0x800, 3


class ArchiveExtractor:
    """Extracts each zip file to a directory of its own.

    Args:
        temporary_directory: Receives the extracted files. The caller deletes it.
    """

    def __init__(self, temporary_directory: Path) -> None:
        self.temporary_directory = temporary_directory
        self._archive_by_directory: dict[Path, Path] = {}

    def __call__(self, source: Path) -> Path:
        """Extract a zip file, and return the directory of its contents.

        Args:
            source: Returned unchanged if it is not a .zip file.
        """
        if source.suffix.lower() != ".zip" or not source.is_file():
            return source
        # The parent is otherwise empty, since readers look there for images and class names.
        directory = self.temporary_directory / f"zip{len(self._archive_by_directory)}" / (source.stem.strip(".") or "_")
        self._archive_by_directory[directory] = source
        try:
            with zipfile.ZipFile(source) as archive:
                members = [member for member in archive.infolist() if not member.filename.endswith(("/", "\\"))]
                self._check_limits(members, source.stat().st_size)
                directory.mkdir(parents=True)
                _extract_members(archive, members, directory)
        except (zipfile.BadZipFile, zlib.error, ValueError, RuntimeError, EOFError, OSError) as error:
            cause = format_error(getattr(error, "strerror", None) or error)
            raise InputError(f"{source}: cannot extract the archive: {cause}") from None
        return directory

    def restore_paths(self, message: str) -> str:
        """Replace each extraction directory in a message with the path of its archive.

        Args:
            message: An error or warning that may name extracted files.
        """
        for directory, archive_path in self._archive_by_directory.items():
            message = message.replace(str(directory), str(archive_path))
        return message

    def _check_limits(self, members: list[zipfile.ZipInfo], archive_bytes: int) -> None:
        """The declared sizes can be trusted, since zipfile stops inflating a member at its declared size."""
        if len(members) > MAX_ARCHIVE_MEMBERS:
            raise ValueError(f"its {len(members):,} files are over the limit of {MAX_ARCHIVE_MEMBERS:,}")
        total_bytes = sum(member.file_size for member in members)
        if total_bytes > (max_bytes := min(MAX_ARCHIVE_BYTES, shutil.disk_usage(self.temporary_directory).free)):
            raise ValueError(f"its uncompressed size of {total_bytes:,} bytes is over the limit of {max_bytes:,}")
        if total_bytes > max(RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * archive_bytes):
            raise ValueError(
                f"it expands to {total_bytes:,} bytes, over the limit of {MAX_COMPRESSION_RATIO} times its size"
            )
        for member in members:
            # zipfile decompresses the other methods in memory, with no bound.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{member.filename} is not compressed with Deflate; unzip it and pass the directory")


@contextmanager
def extract_archives() -> Iterator[ArchiveExtractor]:
    """Yield an extractor whose files are deleted on exit. An `InputError` from the block names the archives."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        extractor = ArchiveExtractor(Path(temporary_directory))
        try:
            yield extractor
        except InputError as error:
            raise InputError(extractor.restore_paths(str(error))) from None


def _extract_members(archive: zipfile.ZipFile, members: list[zipfile.ZipInfo], directory: Path) -> None:
    checksum_by_path: dict[str, int] = {}
    for member in members:
        # A name without the UTF-8 flag is CP437 by the specification, but Unix tools store the file system's bytes.
        is_raw = member.create_system == UNIX_SYSTEM and not member.flag_bits & UTF8_NAME_FLAG
        if is_raw and member.filename == member.orig_filename:
            member.filename = os.fsdecode(member.filename.encode("cp437"))
        member.filename = member.filename.replace("\\", "/")  # Windows PowerShell writes backslashes
        if checksum_by_path.setdefault(archive.extract(member, directory), member.CRC) != member.CRC:
            raise ValueError(f"it has two different files named {member.filename}")
