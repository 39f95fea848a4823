"""The command line's start-up time, compared with importing torch."""

import subprocess
import sys

from harness import BenchmarkContext, Result, measure_median_seconds


def measure_syn2real(_context: BenchmarkContext) -> Result:
    command_lines = "--help", "run --help", "run x --out y --sede 1"
    durations_s = [_time_python("-m", "syn2real", *line.split()) for line in command_lines]
    details = "`--help` {:.2f} s, `run --help` {:.2f} s, a mistyped option {:.2f} s".format(*durations_s)
    return Result(max(durations_s), details)


def measure_baseline(_context: BenchmarkContext) -> Result:
    return Result(_time_python("-c", "import torch"), "`import torch`")


def _time_python(*arguments: str) -> float:
    return measure_median_seconds(lambda: subprocess.run([sys.executable, *arguments], capture_output=True))
