"""The main figures of a scorer's evaluation, as text for a terminal."""

from collections.abc import Iterator

from cxrd_models.evaluation.metrics import METRIC_NAMES, Json
from cxrd_models.results import PRIMARY_FINDING

_COMPARED_METRICS = ("auroc", "tpr", "tnr")


def format_summary(result: Json) -> str:
    """Return a line for each assessed finding of each population, then for each that is compared with a baseline."""
    lines = []
    for population, population_result in result["populations"].items():
        lines.append(f"{population}: {_format_metrics(population_result['pneumonia'])}")
        for finding, metrics in population_result["observations"].items():
            if metrics["validated"]:
                lines.append(f"{population}, {finding}: {_format_metrics(metrics)}")
    if result["comparison"]:
        lines += _format_comparison(result["comparison"])
    return "\n".join(lines)


def _format_metrics(metrics: Json) -> str:
    values = ", ".join(f"{name.upper()} {metrics[name]:.3f}" for name in METRIC_NAMES if metrics[name] is not None)
    if not values:
        return "no certain labels"
    text = f"{values} on {metrics['positives']} positive and {metrics['negatives']} negative films"
    if metrics["mined"] or metrics["uncertain"]:
        text += f" ({metrics['mined']} mined from reports; {metrics['uncertain']} more are uncertain)"
    return text


def _format_comparison(comparison: Json) -> Iterator[str]:
    for population, findings in comparison["populations"].items():
        for finding, result in findings.items():
            difference, intervals = result["difference"], result["difference"]["intervals"]
            values = ", ".join(
                "{} {:+z.3f} ({:+z.3f} to {:+z.3f})".format(name.upper(), difference[name], *intervals[name])
                for name in _COMPARED_METRICS
                if intervals[name]
            )
            yield f"{population}, {finding}, minus the baseline: {values}"
    for finding, counts in (comparison["changes"] or {PRIMARY_FINDING: {}}).items():
        summary = ", ".join(f"{count} {effect}" for effect, count in counts.items())
        yield f"Changed decisions, {finding}: {summary or 'none'}"
