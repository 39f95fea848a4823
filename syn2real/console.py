"""Terminal output: messages, warnings and progress bars."""

import shlex
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

MAX_PRINTED_WARNINGS = 12


def print_message(message: str) -> None:
    """Print to stdout and flush, without corrupting active progress bars.

    Args:
        message: Text. Characters that the stream cannot encode, as in a cp1252 log file, are backslash-escaped.
    """
    encoding = sys.stdout.encoding or "utf-8"
    tqdm.write(message.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def print_warnings(warnings: list[str], overflow_suffix: str = "") -> None:
    """Print the first `MAX_PRINTED_WARNINGS` warnings and a count of the remainder, to keep other output visible.

    Args:
        warnings: One line each.
        overflow_suffix: Appended to the "and N more" line, for example to name a file with the full list.
    """
    for warning in warnings[:MAX_PRINTED_WARNINGS]:
        print_message(warning)
    if len(warnings) > MAX_PRINTED_WARNINGS:
        print_message(f"and {len(warnings) - MAX_PRINTED_WARNINGS} more{overflow_suffix}")


def track_progress(iterable: Iterable[Any] | None, description: str, **options: Any) -> tqdm:
    """Create a progress bar that appears after 2 s, and refreshes only every 30 s if stderr is not a terminal.

    Args:
        iterable: The elements to iterate over, or None for a bar that the caller updates.
        description: The label before the bar.
        **options: Passed to `tqdm`.
    """
    interval_s = 0.2 if sys.stderr.isatty() else 30
    return tqdm(iterable, desc=description, delay=2, mininterval=interval_s, maxinterval=60, smoothing=0.05, **options)


def format_command(prefix: str, *arguments: object) -> str:
    """Build a command line that can be pasted into a shell.

    Args:
        prefix: The program and subcommand, which are not quoted.
        *arguments: Converted with `str` and shell-quoted.
    """
    return f"{prefix} {shlex.join(map(str, arguments))}"
