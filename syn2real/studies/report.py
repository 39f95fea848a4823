"""A study's results.csv and report.html, written from its completed steps."""

import csv
from collections import defaultdict
from itertools import chain
from pathlib import Path
from typing import Any

from syn2real.commands.detector_evaluation import TEST_DETAILS_FILE, TEST_OVERLAYS_FILE
from syn2real.commands.generator_evaluation import NEAREST_FILE, REAL_FILE, SAMPLES_FILE
from syn2real.commands.report import REPORT_FILE
from syn2real.config import flatten_mapping
from syn2real.datasets.formats.predictions import escape_csv_formula
from syn2real.files import hash_value, read_json, write_atomically
from syn2real.metrics.detection import DERIVED_PREFIX, DetectionMetrics, MatchResults
from syn2real.metrics.intervals import Interval, compute_interval
from syn2real.studies.comparison import Comparison, Trial
from syn2real.studies.plan import Plan, ReportRow
from syn2real.studies.planner import FIRST_STAGE_MIX
from syn2real.studies.runner import read_step_result
from syn2real.studies.spec import REAL, StudySpec, split_mix
from syn2real.studies.steps import StepResult
from syn2real.visualization.figures import (
    plot_detection_curves,
    plot_gain_curves,
    plot_label_curves,
    plot_precision_curves,
)
from syn2real.visualization.html import render_page, to_data_uri

LABEL_FIGURE_FILE = "label_curve.png"
RESULTS_FILE = "results.csv"
TEST_SUBSET_SETTINGS = ("dataset.only_class", "dataset.test_objects")
LEADING_COLUMNS = ("mix", "seed", "precision_50", "precision_75", "precision_90", "aupc")
CompletedRows = list[tuple[ReportRow, StepResult]]
ResultTable = dict[str, CompletedRows]  # by mix or source name


def write_study_report(
    name: str, spec: StudySpec, plan: Plan, steps_directory: Path, failures: dict[str, str], output_directory: Path
) -> tuple[Path, Path]:
    """Write report.html and results.csv, omitting incomplete steps, and return their paths.

    Args:
        name: Title of the study.
        spec: The study file.
        plan: The plan built from `spec`.
        steps_directory: Parent of the step directories.
        failures: Error messages by step title, which are listed at the top of the report.
        output_directory: Directory of the two files.
    """
    detectors, sources, labelers, qualities = (
        _read_tables(rows, steps_directory) for rows in (plan.detectors, plan.sources, plan.labelers, plan.qualities)
    )
    report_path, results_path = output_directory / REPORT_FILE, output_directory / RESULTS_FILE
    _write_csv(results_path, [entry for table in detectors.values() for rows in table.values() for entry in rows])
    arms = {
        arm: _build_arm_section(mixes, sources.get(arm, {}), labelers.get(arm, {}), steps_directory)
        for arm, mixes in detectors.items()
    }
    render_page(
        report_path,
        "study.html",
        name=name,
        spec=spec,
        failures=failures,
        contrasts={arm: _list_contrasts(spec, arm) for arm in arms},
        arm_contrasts=_list_arm_contrasts(spec, arms),
        label_figure=_write_label_figure(spec, arms, output_directory / LABEL_FIGURE_FILE),
        gain_figures=_render_gain_figures(spec, arms),
        has_site=any(map(spec.get_sites, spec.mixes)),
        subjects={subject: _build_quality_section(table, steps_directory) for subject, table in qualities.items()},
        arms=arms,
    )
    return report_path, results_path


def _read_tables(rows: list[ReportRow], steps_directory: Path) -> dict[str, ResultTable]:
    """Group the completed rows by table and name, in the order of the study file."""
    tables: dict[str, ResultTable] = defaultdict(dict)
    for row in rows:
        result = read_step_result(steps_directory, row.step)
        tables[row.table].setdefault(row.name, []).extend([(row, result)] if result else [])
    tables = {key: {name: entries for name, entries in table.items() if entries} for key, table in tables.items()}
    return {key: table for key, table in tables.items() if table}


def _list_contrasts(spec: StudySpec, arm: str) -> list[tuple[str, str]]:
    """Return (mix, baseline) pairs: each mix against the arm's first, then the study file's `contrasts`."""
    baseline, *other_mixes = mixes = spec.get_mixes(arm)
    return [(mix, baseline) for mix in other_mixes] + [pair for pair in spec.contrasts if set(pair) <= set(mixes)]


def _list_arm_contrasts(spec: StudySpec, arms: dict[str, dict[str, Any]]) -> list[tuple[str, str, str, bool]]:
    """Return (arm, baseline arm, mix, whether their test scenes are equal) for each mix that both arms have."""
    return [
        (arm, baseline, mix, section["test_key"] == arms[baseline]["test_key"])
        for arm, section in arms.items()
        if (baseline := spec.get_baseline_arm(arm)) != arm and baseline in arms
        for mix in section["comparison"].trials
        if mix in arms[baseline]["comparison"].trials
    ]


def _write_label_figure(spec: StudySpec, arms: dict[str, dict[str, Any]], path: Path) -> str | None:
    """Plot each mix against the number of labels, if arms differ only in that, and return the figure's data URI."""
    overrides = {hash_value(flatten_mapping(spec.get_overrides(arm)) | {"dataset.train_objects": None}) for arm in arms}
    levels: dict[str, dict[int, Interval]] = defaultdict(dict)
    for section in arms.values():
        for mix in section["comparison"].trials:
            if level := section["comparison"].compute_metric(mix, spec.judge_by):
                # A mix with no real data is where the same mix with real data starts.
                names = [name for name in split_mix(mix) if name != REAL]
                count = section["splits"]["train"]["objects"] if REAL in split_mix(mix) else 0
                levels["+".join([REAL, *names])][count] = level
    if len(overrides) != 1 or len(arms) < 2 or any(FIRST_STAGE_MIX in name for name in levels):
        path.unlink(missing_ok=True)
        return None
    plot_label_curves(levels, spec.judge_by).savefig(path, dpi=110)
    return to_data_uri(path)


def _render_gain_figures(spec: StudySpec, arms: dict[str, dict[str, Any]]) -> list[str]:
    """Return the data URI of a figure for each set of arms that differ only in `dataset.train_objects`."""
    gains_by_figure: dict[str, dict[str, dict[int, Interval]]] = defaultdict(lambda: defaultdict(dict))
    for arm, section in arms.items():
        figure_key = hash_value(flatten_mapping(spec.get_overrides(arm)) | {"dataset.train_objects": None})
        for mix, baseline in _list_contrasts(spec, arm):
            if gain := section["comparison"].compute_gain(mix, baseline, spec.judge_by):
                object_count = section["splits"]["train"]["objects"]
                gains_by_figure[figure_key][f"{mix}\nover {baseline}"][object_count] = gain[0]
    # A single-point curve is dropped: it would have no visible confidence band, and so would appear exact.
    curves_by_figure = [
        {label: points for label, points in gains.items() if len(points) > 1} for gains in gains_by_figure.values()
    ]
    return [to_data_uri(plot_gain_curves(curves, spec.judge_by)) for curves in curves_by_figure if curves]


def _write_csv(path: Path, completed_rows: CompletedRows) -> None:
    records = [
        {"mix": escape_csv_formula(row.name), "seed": row.seed, "arm": escape_csv_formula(row.table)}
        | {name.removeprefix(DERIVED_PREFIX): round(value, 6) for name, value in result["scores"]["metrics"].items()}
        | {"true_masks": "model-labelled" if _has_derived_masks(result) else "given"}
        | {"threshold": result["scores"]["threshold"], "detector": row.step.settings["detector.network"]}
        | {name: result[name] for name in ("steps", "run_id")}
        for row, result in completed_rows
    ]
    with write_atomically(path) as temporary_path, temporary_path.open("w", newline="", encoding="utf-8") as file:
        # Rows differ in their metrics: a mix with a site has no false_alarms_per_km2.
        writer = csv.DictWriter(file, list(dict.fromkeys(chain(LEADING_COLUMNS, *records))))
        writer.writeheader()
        writer.writerows(records)


def _build_quality_section(sources: ResultTable, steps_directory: Path) -> dict[str, Any]:
    """Return the template variables of Tables I and II and Fig. 3, for one class. Images are from the first seed."""
    first_row, first_result = next(iter(sources.values()))[0]
    directories = {source: steps_directory / rows[0][0].step.name for source, rows in sources.items()}
    return {
        "features": first_row.step.settings["quality.features"],
        "device": first_result["device"],
        "metrics": {
            source: _aggregate_over_seeds([result["metrics"] for _, result in rows]) for source, rows in sources.items()
        },
        "real_grid": to_data_uri(steps_directory / first_row.step.name / REAL_FILE),
        "sample_grids": {source: to_data_uri(directory / SAMPLES_FILE) for source, directory in directories.items()},
        "nearest_grids": {source: to_data_uri(directory / NEAREST_FILE) for source, directory in directories.items()},
    }


def _build_arm_section(
    mixes: ResultTable, sources: ResultTable, labelers: ResultTable, steps_directory: Path
) -> dict[str, Any]:
    """Return the template variables of Table III and Fig. 4, for one arm."""
    comparison = Comparison({mix: _read_trials(rows, steps_directory) for mix, rows in mixes.items()})
    first_row, first_result = next(iter(mixes.values()))[0]
    false_alarm_rates = comparison.first_trial.metrics.false_alarm_rates
    return {
        "comparison": comparison,
        "settings": first_row.step.settings,
        "test_key": [first_row.step.dependencies[0].key, *map(first_row.step.settings.get, TEST_SUBSET_SETTINGS)],
        "splits": first_result["splits"],
        "has_derived_masks": _has_derived_masks(first_result),
        "labeler": Comparison({"": _read_trials(labelers["labeller"], steps_directory)}) if labelers else None,
        "sources": {
            source: _aggregate_over_seeds([result for _, result in rows]) | {"labels": rows[0][1]["labels"]}
            for source, rows in sources.items()
        },
        "precision_figure": to_data_uri(plot_precision_curves(comparison.compute_mean_curves("precision_by_iou"))),
        "detection_figure": to_data_uri(plot_detection_curves(false_alarm_rates, comparison.compute_mean_curves("pd"))),
        "overlays": {
            mix: to_data_uri(_get_detector_directory(rows[0][0], steps_directory) / TEST_OVERLAYS_FILE)
            for mix, rows in mixes.items()
        },
    }


def _read_trials(completed_rows: CompletedRows, steps_directory: Path) -> dict[int, Trial]:
    trials = {}
    for row, result in completed_rows:
        matches = MatchResults.from_json(read_json(_get_detector_directory(row, steps_directory) / TEST_DETAILS_FILE))
        trials[row.seed] = Trial(DetectionMetrics(**result["scores"]), matches, result["steps"])
    return trials


def _get_detector_directory(row: ReportRow, steps_directory: Path) -> Path:
    return steps_directory / row.step.name / "detector"


def _aggregate_over_seeds(results: list[dict[str, Any]]) -> dict[str, Interval]:
    numeric_keys = [key for key, value in results[0].items() if not isinstance(value, str)]
    return {key: compute_interval([result[key] for result in results]) for key in numeric_keys}


def _has_derived_masks(result: StepResult) -> bool:
    return f"{DERIVED_PREFIX}aupc" in result["scores"]["metrics"]
