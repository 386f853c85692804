"""A film's pixels, for the viewer."""

import json

from fastapi import APIRouter, Response
from fastapi.responses import RedirectResponse

from cxrd.web.console.templating import PositiveInteger
from cxrd.web.dependencies import ServicesDependency
from cxrd_models.errors import CxrdError, FilmDeclinedError, FilmFailedError

router = APIRouter(prefix="/console/films")


@router.get("/{instance_id}.jpg")
def get_preview(services: ServicesDependency, instance_id: PositiveInteger) -> Response:
    try:
        return Response(services.render_preview(instance_id), media_type="image/jpeg")
    except CxrdError:
        return RedirectResponse("/console/static/no-preview.svg", 303)


@router.get("/{instance_id}/pixels")
def get_pixels(services: ServicesDependency, instance_id: PositiveInteger) -> Response:
    """Return `FilmPixels.data`, with the other fields in a header. The status is 204 if it cannot be decoded."""
    try:
        pixels = services.read_pixels(instance_id)
    except (FilmDeclinedError, FilmFailedError):
        return Response(status_code=204)
    layout = {name: value for name, value in vars(pixels).items() if name != "data"}
    return Response(pixels.data, media_type="application/octet-stream", headers={"Pixel-Layout": json.dumps(layout)})
