"""Times syn2real and a baseline for each row, in separate processes. docs/results.md describes the rows."""

import argparse
import importlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

# Each row is a module with the functions `measure_syn2real` and `measure_baseline`.
FAST_ROWS = ("inpainting_step", "detector_step", "sampling", "prediction", "fidelity", "preparation", "startup")
SLOW_ROWS = ("generator_quality", "detector_quality")
COLUMNS = (
    "Row",
    "syn2real's time",
    "Baseline's time",
    "Speed-up",
    "Peak GB",
    "Fraction of matrix multiplication rate",
    "syn2real's details",
    "Baseline's details",
)


def main() -> None:
    options = _parse_options()
    if options.call:
        return _call_and_write_result(options)
    output_directory = (options.out or Path("runs") / f"bench-{time.strftime('%Y%m%d-%H%M%S')}").resolve()
    output_directory.mkdir(parents=True, exist_ok=True)
    data = str(Path(options.data).resolve()) if Path(options.data).exists() else options.data

    def call_in_subprocess(function_path: str) -> dict:
        command = [sys.executable, str(Path(__file__).resolve()), "--call", function_path, "--data", data]
        command += ["--minutes", str(options.minutes)]
        # Runs are logged to a store in the output directory, never to the user's own.
        environment = {key: value for key, value in os.environ.items() if key != "MLFLOW_TRACKING_URI"}
        with (output_directory / f"{function_path}.log").open("w") as log:
            if subprocess.run(command, cwd=output_directory, env=environment, stdout=log, stderr=log).returncode:
                sys.exit(f"{function_path} failed: see {log.name}")
        return json.loads((output_directory / f"{function_path}.json").read_text())

    hardware = call_in_subprocess("harness.measure_hardware")
    print(f"{hardware['details']}; logs in {output_directory}\n")
    print(f"| {' | '.join(COLUMNS)} |\n|{' --- |' * len(COLUMNS)}", flush=True)
    for row in options.rows:
        result, baseline = (call_in_subprocess(f"{row}.measure_{name}") for name in ("syn2real", "baseline"))
        print(_format_row(row, result, baseline, hardware["flop_count"] / hardware["seconds"]), flush=True)


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=FAST_ROWS + SLOW_ROWS, default=FAST_ROWS)
    parser.add_argument(
        "--slow", action="store_const", dest="rows", const=SLOW_ROWS, help="measure quality at a fixed training time"
    )
    parser.add_argument("--data", default="santos", help="a directory of the Santos years, `santos` or `simulated`")
    parser.add_argument(
        "--minutes", type=float, default=3, help="syn2real's training time in the slow rows; the baseline's is 10 times"
    )
    parser.add_argument(
        "--out", type=Path, help="by default a new directory; an existing one's models and their times are reused"
    )
    parser.add_argument("--call", help=argparse.SUPPRESS)
    return parser.parse_args()


def _format_row(row: str, result: dict, baseline: dict, peak_flops_per_s: float) -> str:
    # A result without its own FLOP count does the same arithmetic as the baseline.
    rates = [(entry["flop_count"] or baseline["flop_count"]) / entry["seconds"] for entry in (result, baseline)]
    cells = [
        row,
        f"{result['seconds']:.3g} s",
        f"{baseline['seconds']:.3g} s",
        f"{baseline['seconds'] / result['seconds']:.2f}",
        f"{result['peak_gb']:.1f}, {baseline['peak_gb']:.1f}",
        ", ".join(f"{rate / peak_flops_per_s:.1%}" for rate in rates) if baseline["flop_count"] else "",
        result["details"],
        baseline["details"],
    ]
    return f"| {' | '.join(cells)} |"


def _call_and_write_result(options: argparse.Namespace) -> None:
    from harness import BenchmarkContext, get_peak_memory_gb

    module_name, function_name = options.call.split(".")
    measure = getattr(importlib.import_module(module_name), function_name)
    result = measure(BenchmarkContext(options.data, options.minutes))
    Path(f"{options.call}.json").write_text(json.dumps(result._asdict() | {"peak_gb": get_peak_memory_gb()}))


if __name__ == "__main__":
    main()
