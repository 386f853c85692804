"""Chest phantoms encoded in each supported transfer syntax, by DCMTK where it has an encoder."""

import io
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image
from pydicom import dcmread, uid
from pydicom.encaps import encapsulate, generate_frames

from tests.support.images import make_chest_film, make_chest_pixels, save_dataset
from tests.support.requirements import require_program

PIXELS_12_BIT = make_chest_pixels(size=(255, 241))
PIXELS_8_BIT = (PIXELS_12_BIT >> 4).astype(np.uint8)
PIXELS_RGB = np.dstack([PIXELS_8_BIT] * 3)
PIXELS_BY_TYPE = {
    "8-bit": PIXELS_8_BIT,
    "12-bit": PIXELS_12_BIT,
    "signed": PIXELS_12_BIT.astype(np.int16) - 2048,
    "RGB": PIXELS_RGB,
}
# A string is a DCMTK command. DCMTK cannot encode JPEG 2000, so a dict holds options for pydicom or for OpenJPH.
LOSSLESS_ENCODERS = {
    uid.ExplicitVRLittleEndian: "dcmconv +te",
    uid.ImplicitVRLittleEndian: "dcmconv +ti",
    uid.ExplicitVRBigEndian: "dcmconv +tb",
    uid.DeflatedExplicitVRLittleEndian: "dcmconv +td",
    uid.RLELossless: "dcmcrle",
    uid.JPEGLosslessSV1: "dcmcjpeg +e1 +fs 4",
    uid.JPEGLossless: "dcmcjpeg +el",
    uid.JPEGLSLossless: "dcmcjpls +el",
    uid.JPEG2000Lossless: {},
    uid.HTJ2KLossless: {"reversible": True},
    uid.HTJ2KLosslessRPCL: {"reversible": True, "tlm": True},
}
LOSSY_ENCODERS = {
    uid.JPEGBaseline8Bit: "dcmcjpeg +eb +q 98",
    uid.JPEGExtended12Bit: "dcmcjpeg +ee +q 98",
    uid.JPEGLSNearLossless: "dcmcjpls +en +md 1",
    uid.JPEG2000: {"j2k_cr": [2]},
    uid.HTJ2K: {"reversible": False, "level": 0.0001},
}
# One lossless syntax for each codestream format.
CODESTREAM_SYNTAXES = [uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless, uid.HTJ2KLossless]


def run_dcmtk(command, source_path, output_path):
    """Run the DCMTK converter `command`, and return `output_path`."""
    program_name, *options = command.split()
    subprocess.run([require_program(program_name), *options, source_path, output_path], check=True, capture_output=True)
    return output_path


def encode_film(syntax, pixel_type="12-bit"):
    """Return a new data set that holds `PIXELS_BY_TYPE[pixel_type]` in the transfer syntax `syntax`."""
    film = dcmread(io.BytesIO(_encode_file(syntax, pixel_type)))
    assert film.file_meta.TransferSyntaxUID == syntax
    return film


@cache
def _encode_file(syntax, pixel_type):
    pixels = PIXELS_BY_TYPE[pixel_type]
    film = make_chest_film(pixels=pixels)
    encoder = (LOSSLESS_ENCODERS | LOSSY_ENCODERS)[syntax]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "film.dcm")
        if isinstance(encoder, str):
            return run_dcmtk(encoder, save_dataset(film, path), Path(directory, "encoded.dcm")).read_bytes()
        if "reversible" in encoder:
            film = make_encapsulated_film(imagecodecs.htj2k_encode(pixels, planar=False, **encoder), syntax, pixels)
        else:
            film.compress(syntax, **encoder)
        return save_dataset(film, path).read_bytes()


def make_encapsulated_film(frame, syntax, pixels=PIXELS_12_BIT):
    """Return a film whose header describes `pixels` and whose Pixel Data is the compressed `frame`."""
    film = make_chest_film(pixels=pixels, PixelData=encapsulate([bytes(frame)]))
    film.file_meta.TransferSyntaxUID = syntax
    return film


def get_frame(film):
    return next(generate_frames(film.PixelData, number_of_frames=1))


def encode_with_pillow(pixels, image_format, **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, **options)
    return buffer.getvalue()
