"""`syn2real report`"""

from pathlib import Path

from syn2real.commands.composited import DETECTABILITY_FIGURE
from syn2real.commands.detector_evaluation import OVERLAYS_FILE, PD_CURVE_FILE
from syn2real.commands.generate import PREVIEW_FILE
from syn2real.commands.generator_evaluation import SAMPLES_FILE
from syn2real.commands.train_detector import CHIPS_FILE
from syn2real.console import print_message
from syn2real.files import lock_output_directory
from syn2real.training.checkpoints import Checkpoint, CheckpointMetadata
from syn2real.visualization.html import render_page, to_data_uri

REPORT_FILE, CONTROL_DIRECTORY, SITE_DIRECTORY = "report.html", "control", "site"
COMPARED_METRICS = {"pooled_ap50": "box AP50", "pd_1": "Pd at 1 false alarm a scene"}


def rewrite_report(directory: Path) -> Path:
    """Write report.html, and print and return its path.

    Args:
        directory: The output directory of `run` or `train`.
    """
    path = write_report(directory)
    print_message(f"Report: {path}")
    return path


def write_report(directory: Path) -> Path:
    """Write report.html, and return its path.

    Args:
        directory: A directory that contains detector.ckpt.
    """
    metadata = Checkpoint.read(directory / "detector.ckpt", "detector").metadata
    paths = {"curve": directory / "detector" / PD_CURVE_FILE, "overlays": directory / "detector" / OVERLAYS_FILE}
    if metadata.synthetic_image_count:
        paths |= {
            "samples": directory / "generator" / SAMPLES_FILE,
            "synthetic": directory / "synthetic" / PREVIEW_FILE,
        }
    paths["chips"] = directory / "detector" / CHIPS_FILE
    if metadata.site_scenes:
        paths["detectability"] = directory / SITE_DIRECTORY / DETECTABILITY_FIGURE
        paths["site"] = directory / SITE_DIRECTORY / PREVIEW_FILE
    control = _read_control(metadata, directory / CONTROL_DIRECTORY / "detector.ckpt")
    regressions = _list_regressions(metadata, control) if control else []
    if regressions:
        print_message(f"On validation scenes it scores below its real-only control: {'; '.join(regressions)}")
    images = {name: to_data_uri(path) for name, path in paths.items() if path.exists()}  # a stage may not have run
    with lock_output_directory(directory, "report", {}, [directory / REPORT_FILE]):
        render_page(
            directory / REPORT_FILE,
            "report.html",
            images=images,
            control=control,
            regressions=regressions,
            **vars(metadata),
        )
    return directory / REPORT_FILE


def _read_control(metadata: CheckpointMetadata, path: Path) -> CheckpointMetadata | None:
    has_mix = metadata.mix_fingerprints or metadata.settings["detector.sources"]
    control = Checkpoint.read(path, "detector").metadata if has_mix and path.exists() else None
    return control if control and control.dataset_fingerprint == metadata.dataset_fingerprint else None


def _list_regressions(metadata: CheckpointMetadata, control: CheckpointMetadata) -> list[str]:
    metrics, control_metrics = metadata.scores["validation"]["metrics"], control.scores["validation"]["metrics"]
    return [
        f"{title} {metrics[name]:.2f} against {control_metrics[name]:.2f}"
        for name, title in COMPARED_METRICS.items()
        if round(metrics[name], 2) < round(control_metrics[name], 2)
    ]
