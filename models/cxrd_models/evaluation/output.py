"""Writing an evaluation as JSON and as a self-contained HTML page."""

import io
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from cxrd_models.atomic_files import open_atomically
from cxrd_models.evaluation.metrics import BOOTSTRAP_RESAMPLE_COUNT, Json
from cxrd_models.table_writer import write_rows

_UNDEFINED_VALUE = "\N{EN DASH}"


def write_evaluation(output_directory: Path, template_name: str, result: Json, **template_variables: object) -> None:
    """Write `result` as evaluation.json, and render it with `template_name` as evaluation.html."""
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    environment.filters.update(figure=format_number, percent=format_percent, signed=_format_difference)
    write_private_file(output_directory / "evaluation.json", [json.dumps(result, indent=2, allow_nan=False), "\n"])
    page = environment.get_template(template_name).render(
        result, resamples=BOOTSTRAP_RESAMPLE_COUNT, **template_variables
    )
    write_private_file(output_directory / "evaluation.html", [page])


def write_private_file(path: Path, chunks: Iterable[str]) -> None:
    """Replace `path` with a new file of mode 0600. An existing file would keep its mode, which may be wider."""
    with open_atomically(path, durable=False, mode=0o600) as file:
        file.writelines(chunk.encode(errors="replace") for chunk in chunks)


def write_private_table(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    text = io.StringIO()
    write_rows(text, columns, ([row[column] for column in columns] for row in rows))
    write_private_file(path, [text.getvalue()])


def _format_difference(value: float | None, decimal_count: int = 3) -> str:
    return _UNDEFINED_VALUE if value is None else f"{value:+z.{decimal_count}f}"


def format_number(value: float | None, decimal_count: int = 2) -> str:
    return _UNDEFINED_VALUE if value is None else f"{value:.{decimal_count}f}"


def format_percent(value: float | None) -> str:
    return _UNDEFINED_VALUE if value is None else f"{value:.1%}"
