"""Matplotlib figures of detector metrics."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from syn2real.metrics.coco import IOU_THRESHOLDS
from syn2real.metrics.detection import DetectionMetrics
from syn2real.metrics.intervals import Interval

Curves = Mapping[str, Sequence[float]]


def plot_precision_curves(curves: Curves) -> Figure:
    """Plot precision against mask IoU.

    Args:
        curves: Precision at each of `IOU_THRESHOLDS`, by legend label.
    """
    return _plot_curves(IOU_THRESHOLDS, curves, "Mask IoU", "Precision (the paper's Eq. 8)", marker="o", markersize=3)


def plot_detection_curves(rates: Sequence[float], curves: Curves) -> Figure:
    """Plot the probability of detection against the false alarm rate.

    Args:
        rates: False alarms per scene.
        curves: Pd at each of `rates`, by legend label.
    """
    return _plot_curves(rates, curves, "False alarms a scene", "Share of objects found (Pd)", drawstyle="steps-post")


def plot_pd_by_split(metrics_by_split: Mapping[str, DetectionMetrics]) -> Figure:
    """Plot one detector's Pd curve on each split, with a marker at its operating point.

    Args:
        metrics_by_split: Metrics by split name. All must have the same `false_alarm_rates`.
    """
    rates = next(iter(metrics_by_split.values())).false_alarm_rates
    curves = {f"{split}\n(dot: default threshold)": result.pd for split, result in metrics_by_split.items()}
    figure = plot_detection_curves(rates, curves)
    (axes,) = figure.axes
    for line, result in zip(list(axes.lines), metrics_by_split.values(), strict=True):
        operating_point = result.metrics["false_alarms_at_threshold"], result.metrics["pd_at_threshold"]
        axes.plot(*operating_point, "o", color=line.get_color())
    return figure


def plot_gain_curves(gains: Mapping[str, Mapping[int, Interval]], metric_name: str) -> Figure:
    """Plot the gain over a baseline against the number of real training objects, with confidence bands.

    Args:
        gains: Gain by legend label and then by object count.
        metric_name: Metric for the y-axis label.
    """
    figure, lines = Figure(figsize=(8, 4), layout="constrained"), []
    axes = figure.add_subplot(xlabel="Real objects in training", ylabel=f"Gain in {metric_name}", xscale="log")
    for gain_by_count in gains.values():
        object_counts, intervals = zip(*sorted(gain_by_count.items()), strict=True)
        lines += axes.plot(object_counts, [interval.mean for interval in intervals], marker="o")
        low, high = np.array([(interval.low, interval.high) for interval in intervals], float).T
        axes.fill_between(object_counts, low, high, color=lines[-1].get_color(), alpha=0.12)
    ticks = sorted({count for gain_by_count in gains.values() for count in gain_by_count})
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.axhline(0, color="black", linewidth=0.8)
    _add_grid_and_legend(axes, lines, list(gains))
    return figure


def plot_label_curves(levels: Mapping[str, Mapping[int, Interval]], metric_name: str) -> Figure:
    """Plot a metric against the number of labelled objects, with 95% intervals.

    Args:
        levels: The metric by legend label and then by object count, which may be 0.
        metric_name: Metric for the y-axis label.
    """
    figure, lines = Figure(figsize=(8, 4), layout="constrained"), []
    axes = figure.add_subplot(xlabel="Labelled objects in training", ylabel=metric_name, ylim=(0, 1))
    counts = sorted({count for by_count in levels.values() for count in by_count})
    for index, by_count in enumerate(levels.values()):
        object_counts, intervals = zip(*sorted(by_count.items()), strict=True)
        positions = np.searchsorted(counts, object_counts) + 0.06 * (index - (len(levels) - 1) / 2)
        lines += axes.plot(positions, [interval.mean for interval in intervals], marker="o")
        low, high = np.array([(interval.low, interval.high) for interval in intervals], float).T
        axes.vlines(positions, low, high, color=lines[-1].get_color(), alpha=0.5)
    axes.set_xticks(range(len(counts)), map(str, counts))
    _add_grid_and_legend(axes, lines, list(levels))
    return figure


def plot_detectability(table: Mapping[str, Any]) -> Figure:
    """Plot Pd against object length, for all ranges together and for each band of range.

    Args:
        table: The content of detectability.json.
    """
    curves = {"all ranges": table["by_length_m"]}
    curves |= {f"{band['low']:.0%} to {band['high']:.0%} of range": band["by_length_m"] for band in table["by_range"]}
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.add_subplot(
        xlabel="Object length (m)", ylabel="Pd", ylim=(0, 1.03), title="Rendered objects, not real ones"
    )
    lines = [
        axes.plot([(row["low"] * row["high"]) ** 0.5 for row in rows], [row["pd"] for row in rows], marker="o")[0]
        for rows in curves.values()
    ]
    lines[0].set(color="black", linewidth=2.5)
    _add_grid_and_legend(axes, lines, list(curves))
    return figure


def _plot_curves(x_values: Any, curves: Curves, xlabel: str, ylabel: str, **style: Any) -> Figure:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.add_subplot(xlabel=xlabel, ylabel=ylabel, ylim=(0, 1.03))
    lines = [axes.plot(x_values, y_values, **style)[0] for y_values in curves.values()]
    _add_grid_and_legend(axes, lines, list(curves))
    return figure


def _add_grid_and_legend(axes: Axes, lines: list[Line2D], labels: list[str]) -> None:
    axes.grid(alpha=0.3)
    for text in axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False).get_texts():
        text.set_parse_math(False)  # user-defined labels may contain dollar signs
