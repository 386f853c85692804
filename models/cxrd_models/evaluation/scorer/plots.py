"""The plots of the scorer's evaluation page."""

import base64
import io
from collections.abc import Callable

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cxrd_models.evaluation.metrics import Json

_METHOD_COLOURS = {
    "this bundle": "#1b4f8a",
    "zero-shot": "#777777",
    "prompts": "#d98c00",
    "probe": "#008f6b",
    "knn": "#b5508f",
    "lora": "#56a8dc",
    "finetune": "#c0392b",
}
_BUNDLE_COLOUR = _METHOD_COLOURS["this bundle"]
_BAR_GROUP_WIDTH = 0.8
_STYLE = {
    "text.parse_math": False,  # A column name may contain "$".
    "svg.hashsalt": "cxrd",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def render_plot(plot_name: str, *arguments: object) -> str:
    """Return the plot `plot_name` as an SVG data URL. The first of `arguments` is one population's result."""
    plot_functions: dict[str, Callable[..., None]] = {
        "roc": _plot_roc_curve,
        "calibration": _plot_calibration_curve,
        "methods": _plot_learning_curves,
        "gaps": _plot_subgroup_gaps,
    }
    svg_buffer = io.BytesIO()
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(4.6, 3.4), layout="constrained")
        plot_functions[plot_name](figure.subplots(), *arguments)
        figure.savefig(svg_buffer, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg_buffer.getvalue()).decode()}"


def _draw_unit_square(axes: Axes, x_label: str, y_label: str) -> None:
    axes.plot([0, 1], [0, 1], ":", color="#999999")
    axes.set(xlabel=x_label, ylabel=y_label, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))


def _plot_roc_curve(axes: Axes, population: Json) -> None:
    _draw_unit_square(axes, "False positive rate", "True positive rate")
    fpr, tpr = zip(*population["roc"], strict=True)
    axes.plot(fpr, tpr, color=_BUNDLE_COLOUR)
    metrics = population["pneumonia"]
    axes.plot(1 - metrics["tnr"], metrics["tpr"], "o", color="#c0392b", label="At the bundle's threshold")
    axes.legend(loc="lower right")


def _plot_calibration_curve(axes: Axes, population: Json) -> None:
    _draw_unit_square(axes, "Mean score", "Fraction with pneumonia")
    points = population["calibration"]["bins"]
    axes.plot([point["score"] for point in points], [point["share"] for point in points], "o-", color=_BUNDLE_COLOUR)


def _plot_learning_curves(axes: Axes, population: Json, metric: str) -> None:
    points = population["methods"]
    label_counts = [point["labels"] for point in points]
    for method, colour in _METHOD_COLOURS.items():
        if method in points[0]:
            axes.plot(label_counts, [point[method][metric] for point in points], "o-", color=colour, label=method)
    axes.axhline(population["pneumonia"][metric], ls="--", color=_BUNDLE_COLOUR, label="this bundle")
    axes.set(xscale="log", xlabel="Labelled films", ylabel=metric.upper())
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.xaxis.set_minor_formatter("")
    axes.legend(ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))


def _plot_subgroup_gaps(axes: Axes, population: Json) -> None:
    gaps_by_column = {column: result["gaps"] for column, result in population["subgroups"].items() if result["gaps"]}
    methods = list(next(iter(gaps_by_column.values())))
    bar_width = _BAR_GROUP_WIDTH / len(methods)
    column_positions = range(len(gaps_by_column))
    for method_index, method in enumerate(methods):
        positions = [centre - _BAR_GROUP_WIDTH / 2 + (method_index + 0.5) * bar_width for centre in column_positions]
        heights = [gaps[method]["mcc"] for gaps in gaps_by_column.values()]
        axes.bar(positions, heights, bar_width, color=_METHOD_COLOURS[method], label=method)
    axes.set_xticks(column_positions, [column[:16] for column in gaps_by_column])
    axes.set(ylabel="Gap in MCC")
    axes.legend(ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
