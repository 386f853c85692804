"""The jobs of the PREVIEWS role, which render films for the console."""

from io import BytesIO
from pathlib import Path

from PIL import Image

from cxrd.reports.geometry import get_pixel_aspect_ratio
from cxrd.worker.jobs import FilmPixels, FilmPixelsJob
from cxrd_models.films import read_header
from cxrd_models.films.display import read_windowable_pixels, view_film
from cxrd_models.stage_metrics import StageMetrics

_PREVIEW_MAX_SIDE_PIXELS = 1400
_PREVIEW_JPEG_QUALITY = 90


def render_film(job: Path | FilmPixelsJob, metrics: StageMetrics) -> bytes | FilmPixels:
    with metrics.measure_stage("preview"):
        return _read_pixels(job.film_path) if isinstance(job, FilmPixelsJob) else _render_preview(job)


def _render_preview(film_path: Path) -> bytes:
    """Return the film as a downscaled JPEG."""
    buffer = BytesIO()
    image = Image.fromarray(view_film(film_path))
    image.thumbnail((_PREVIEW_MAX_SIDE_PIXELS, _PREVIEW_MAX_SIDE_PIXELS), Image.Resampling.HAMMING)
    image.save(buffer, "JPEG", quality=_PREVIEW_JPEG_QUALITY)
    return buffer.getvalue()


def _read_pixels(film_path: Path) -> FilmPixels:
    values, black, white = read_windowable_pixels(film_path)
    rows, columns = values.shape
    header = read_header(film_path)
    pixel_aspect_ratio = get_pixel_aspect_ratio(header) if header else 1
    return FilmPixels(values.astype("<u2", copy=False).tobytes(), columns, rows, black, white, pixel_aspect_ratio)
