"""The `syn2real study` command."""

from collections import defaultdict
from concurrent.futures import Executor
from itertools import cycle
from pathlib import Path

import torch
from matplotlib import colormaps
from matplotlib.colors import to_hex

from syn2real.commands.detector_evaluation import IOU_CURVE, PD_CURVE, RECALL_CURVE
from syn2real.config import DetectorSettings, Overrides, Preset
from syn2real.config_loading import resolve_preset
from syn2real.console import print_message
from syn2real.errors import InputError
from syn2real.files import PathLike, lock_output_directory, read_json
from syn2real.metrics.detection import DERIVED_PREFIX
from syn2real.studies.executors import ClusterExecutor, RestartingProcessExecutor, SerialExecutor
from syn2real.studies.plan import Plan, Step
from syn2real.studies.planner import Planner
from syn2real.studies.report import REPORT_FILE, RESULTS_FILE, write_study_report
from syn2real.studies.runner import read_step_result, run_steps
from syn2real.studies.spec import StudySpec, read_spec
from syn2real.studies.steps import EMPTY_TEST_SPLIT_MESSAGE, Workspace
from syn2real.tracking.runs import Run, track_run
from syn2real.tracking.store import get_ui_url
from syn2real.tracking.views import COLOR_TAG, save_children_view

STEPS_DIRECTORY = "steps"
DEFAULT_CLUSTER_JOB_COUNT = 16
VARIANT_TAG = "variant"  # equal for the runs that differ only in their seed
VARIANT_COLORS = [to_hex(colormaps["tab20"](index)) for index in (*range(0, 20, 2), *range(1, 20, 2))]


def run_study(
    config: Path,
    output_directory: Path,
    sources: list[Path],
    test_sources: list[Path],
    preset: Preset | None,
    jobs: int | None,
    dry_run: bool,
    overrides: Overrides | None,
    cluster: PathLike | None,
) -> Path:
    """Run the incomplete steps of a study, write its report, and return the report's path.

    Args:
        config: A study file.
        output_directory: Receives report.html, results.csv and the steps.
        sources: Real data, which replaces the file's `data` and `test`.
        test_sources: Sources assigned entirely to the test split, which replace the file's `test`.
        preset: Base settings. By default the file's preset, or else one that suits the hardware.
        jobs: Number of concurrent steps. By default one per GPU, or 16 on a cluster.
        dry_run: Only list the steps and their status, and return `output_directory`.
        overrides: Settings by dotted name, which apply to every step.
        cluster: A YAML file of submitit parameters, to run each step as a SLURM job.
    """
    spec = read_spec(config)
    steps_directory = output_directory / STEPS_DIRECTORY
    report_path, results_path = output_directory / REPORT_FILE, output_directory / RESULTS_FILE
    if sources:
        spec.data, spec.test = list(map(str, sources)), []
    if test_sources:
        spec.test = list(map(str, test_sources))
    planner = Planner(
        spec, config, resolve_preset(preset or spec.preset), overrides or {}, _get_stored_network(steps_directory)
    )
    plan, experiment = planner.build_plan(), planner.resolve_settings()["experiment"]
    if dry_run:
        for step in plan.steps:
            status = "to do" if read_step_result(steps_directory, step) is None else "done"
            print_message(f"{status:6}{step.name:24}{step.title}")
        return output_directory
    tags, failures = _build_run_tags(plan), {}
    jobs = jobs or (DEFAULT_CLUSTER_JOB_COUNT if cluster else max(1, torch.cuda.device_count()))
    executor = _create_executor(cluster, output_directory, jobs)
    with (
        lock_output_directory(output_directory, "study", {}, [steps_directory, report_path, results_path]),
        track_run(output_directory / ".mlflow-study.json", config.stem, experiment, {"study": config.stem}) as run,
    ):
        run.log_config(spec.model_dump(mode="json") | {"preset": planner.preset, "overrides": dict(overrides or {})})
        _attach_step_runs(run, steps_directory, plan.steps, tags)
        run.detach_stale_runs("step", {step.name for step in plan.steps})
        _check_test_splits(config, plan, steps_directory)
        for step, cause in run_steps(plan.steps, Workspace(steps_directory, experiment, run.id), executor, jobs):
            _attach_step_runs(run, steps_directory, [step], tags)
            if step.kind == "data":
                _check_test_splits(config, plan, steps_directory)
            if cause:
                failures[step.title] = cause
                print_message(f"Not done: {step.title}: {cause}")
        for path in write_study_report(config.stem, spec, plan, steps_directory, failures, output_directory):
            run.log_file(path)
        print_message(f"Report:  {report_path}\nResults: {results_path}")
        charts_url = save_children_view(run, VARIANT_TAG, _list_charts(spec, plan, steps_directory))
        print_message(f"Next: syn2real ui, and to compare the mixes, {get_ui_url()}/{charts_url}")
        if failures:
            title, cause = next(iter(failures.items()))
            raise InputError(f"{config}: {len(failures)} of {len(plan.steps)} steps were not done. {title}: {cause}")
    return report_path


def _get_stored_network(steps_directory: Path) -> str:
    """Return the default detector. A study begun when that was `small` keeps it, so its finished steps stay valid."""
    paths = (path for kind in ("detector", "generator") for path in steps_directory.glob(f"{kind}-*/done.json"))
    # Every training step has had this setting since the default changed.
    is_earlier = any("dataset.subset_seed" not in read_json(path)["settings"] for path in paths)
    return "small" if is_earlier else DetectorSettings.network


def _create_executor(cluster_config: PathLike | None, output_directory: Path, job_count: int) -> Executor:
    if cluster_config:
        return ClusterExecutor(Path(cluster_config), output_directory / "jobs", job_count)
    return RestartingProcessExecutor(job_count) if job_count > 1 else SerialExecutor()


def _check_test_splits(config_path: Path, plan: Plan, steps_directory: Path) -> None:
    """Reject an empty test split as soon as the data is split, before hours of generator training."""
    for data_step in {row.step.dependencies[0] for row in plan.detectors}:
        result = read_step_result(steps_directory, data_step)
        if result and not result["splits"].get("test", {}).get("objects"):
            raise InputError(f"{config_path}: {EMPTY_TEST_SPLIT_MESSAGE}")


def _list_charts(spec: StudySpec, plan: Plan, steps_directory: Path) -> dict[str, list[str]]:
    """Return the metrics that the study's link opens on, by heading."""
    results = (read_step_result(steps_directory, row.step) for row in plan.detectors)
    names: dict[str, float] = next((result["scores"]["metrics"] for result in results if result), {})
    judged = spec.judge_by if spec.judge_by in names else DERIVED_PREFIX + spec.judge_by
    mix_metrics = dict.fromkeys([judged, IOU_CURVE, "pd_1", PD_CURVE, "box_ap50", RECALL_CURVE])
    return {
        "Mixes": [f"test/{name}" for name in mix_metrics if plan.detectors],
        "Generators (lower is better)": [f"headline/{name}" for name in ("fid", "kid") if plan.qualities],
    }


def _build_run_tags(plan: Plan) -> dict[Step, dict[str, str]]:
    """Return each step's MLflow tags. The tag of a step that several arms use lists all of them."""
    # The innermost dictionaries are insertion-ordered sets.
    tag_values: dict[Step, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for rows, table_tag, name_tag in ((plan.detectors, "arm", "mix"), (plan.qualities, "class", "source")):
        for row in rows:
            tag_values[row.step][table_tag][row.table] = tag_values[row.step][name_tag][row.name] = None
            name = row.name if name_tag == "mix" else f"{row.name} samples"
            tag_values[row.step][VARIANT_TAG][f"{name} ({row.table})" if row.table else name] = None
    tags = {
        step: {"step": step.name, "kind": "mix" if "mix" in tag_values[step] else step.kind}
        | ({"seed": str(step.settings["seed"])} if "seed" in step.settings else {})
        | {tag: ", ".join(values) for tag, values in tag_values[step].items() if any(values)}
        for step in plan.steps
    }
    variants = dict.fromkeys(tags[row.step][VARIANT_TAG] for row in plan.detectors + plan.qualities)
    colors = dict(zip(variants, cycle(VARIANT_COLORS)))
    for step_tags in tags.values():
        step_tags |= {COLOR_TAG: colors[step_tags[VARIANT_TAG]]} if VARIANT_TAG in step_tags else {}
    return tags


def _attach_step_runs(
    parent_run: Run, steps_directory: Path, steps: list[Step], tags: dict[Step, dict[str, str]]
) -> None:
    for step in steps:
        if run_id := (read_step_result(steps_directory, step) or {}).get("run_id"):
            parent_run.attach_child_run(run_id, step.title, tags[step])
