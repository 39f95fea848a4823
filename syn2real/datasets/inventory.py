"""Lists every file under the inputs with a status, so that no command passes over a file without a record."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from syn2real.datasets.images import is_image, is_xtf
from syn2real.errors import InputError
from syn2real.files import walk_files

# Suffixes of files that cannot hold sonar data, by the reason for ignoring them. Any other suffix might.
HARMLESS_SUFFIXES = {
    "text, labels or settings": ".txt .json .jsonl .xml .yaml .yml .csv .tsv .names .data .cache .cfg .ini .toml .log",
    "a document": ".md .rst .pdf .doc .docx .odt .rtf .xls .xlsx .ods .ppt .pptx .htm .html .css .svg .bib .cff .tex",
    "a sidecar or map layer": ".tfw .tifw .pgw .pngw .jgw .jpgw .j2w .bpw .gfw .wld .prj .aux .ovr .rrd .msk .xmp "
    ".geojson .kml .gpx .shp .shx .dbf .cpg .qgs .qgz .qml .md5 .sha1 .sha256",
    "a program, shortcut or model": ".py .pyc .ipynb .sh .bat .ps1 .m .r .js .url .lnk .ico .ckpt .onnx .pt .pth",
}
REASON_BY_SUFFIX = {suffix: reason for reason, suffixes in HARMLESS_SUFFIXES.items() for suffix in suffixes.split()}
HARMLESS_NAME_PATTERN = re.compile(
    r"(readme|licen[cs]e|copying|copyright|notice|authors|citation|changelog|version)([ ._-].*)?"
    r"|(md5|sha\d+)sums?|(eh)?thumbs\.db|mlflow\.db.*|makefile|dockerfile|icon\r|.*:zone\.identifier",
    re.I,
)


class FileStatus(StrEnum):
    """What a command does with an input file. The values are shown to users."""

    USED = "used"
    IGNORED = "ignored"
    NOT_UNDERSTOOD = "not understood"


@dataclass(frozen=True)
class InputFile:
    """One entry of an inventory.

    Attributes:
        path: A file, or a directory whose whole contents have this status.
        status: `IGNORED` only if the file cannot hold data that the command needs.
        reason: Why it has that status, as a phrase for messages. Empty if it is used.
    """

    path: Path
    status: FileStatus
    reason: str = ""


def list_input_files(inputs: Iterable[Path]) -> list[InputFile]:
    """List each file once, in a deterministic order. Images and XTF recordings are `USED`, and are not opened.

    Args:
        inputs: Files, which are `USED` whatever their suffix, and directories, which are searched recursively.

    Raises:
        InputError: An input does not exist.
    """
    by_absolute_path: dict[Path, InputFile] = {}
    for source in inputs:
        if not source.exists():
            raise InputError(f"{source}: no such file or directory")
        if source.is_dir():
            entries = [_classify_file(path, skip_reason) for path, skip_reason in walk_files(source)]
        else:
            entries = [InputFile(source, FileStatus.USED)]
        for entry in entries:
            if entry.status is FileStatus.USED or entry.path.absolute() not in by_absolute_path:
                by_absolute_path[entry.path.absolute()] = entry
    return list(by_absolute_path.values())


def _classify_file(path: Path, skip_reason: str) -> InputFile:
    if skip_reason:
        return InputFile(path, FileStatus.IGNORED, skip_reason)
    if not path.is_file():
        return InputFile(path, FileStatus.NOT_UNDERSTOOD, "a broken link, a special file or an unreadable directory")
    if is_image(path) or is_xtf(path):
        return InputFile(path, FileStatus.USED)
    if reason := REASON_BY_SUFFIX.get(path.suffix.lower()):
        return InputFile(path, FileStatus.IGNORED, reason)
    if HARMLESS_NAME_PATTERN.fullmatch(path.name):
        return InputFile(path, FileStatus.IGNORED, "documentation or a system file")
    return InputFile(path, FileStatus.NOT_UNDERSTOOD, "not a supported file type")
