"""Decoding of PNG and JPEG files."""

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from cxrd_models.dicom.codestream import parse_jpeg
from cxrd_models.dicom.file_reader import PNG_SIGNATURE, PngJpegFile
from cxrd_models.errors import FilmDeclinedError
from cxrd_models.films.codecs import decode_jpeg
from cxrd_models.films.geometry import Orientation
from cxrd_models.films.grayscale_pipeline import DecodedImage, build_linear_image
from cxrd_models.films.pixel_arrays import MAX_PIXELS, Mask, RawPixels, check_size, convert_to_grayscale

_MID_GREY_PIXELS = (128, (128, 128, 128))
_LUMINANCE_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601, as in Pillow
_ORIENTATION_BY_EXIF_VALUE = {
    2: Orientation(0, is_flipped=True),
    3: Orientation(2),
    4: Orientation(2, is_flipped=True),
    5: Orientation(3, is_flipped=True),
    6: Orientation(3),
    7: Orientation(1, is_flipped=True),
    8: Orientation(1),
}


def decode_png_or_jpeg(file: PngJpegFile) -> tuple[DecodedImage, Orientation]:
    """Return the image as it is stored, with transparent pixels hidden, and the orientation that Exif gives it."""
    file.check_complete()
    image_class = PngImageFile if file.is_png else JpegImageFile
    try:
        image: Image.Image = image_class(file.seek_to_start())
    except Image.DecompressionBombError:  # Pillow's own limit, which is above MAX_PIXELS
        raise FilmDeclinedError(f"its count of pixels is over the limit of {MAX_PIXELS:,}") from None
    check_size(image.height, image.width, getattr(image, "n_frames", 1))
    if file.is_png:
        return build_linear_image(*_decode_png(file)), _get_exif_orientation(_read_png_metadata(file, image))
    _check_jpeg_data(file, image)
    raw_pixels = np.asarray(image) if image.mode == "L" else convert_to_grayscale(image)
    return build_linear_image(raw_pixels, None), _get_exif_orientation(image)


def _get_exif_orientation(image: Image.Image) -> Orientation:
    return _ORIENTATION_BY_EXIF_VALUE.get(image.getexif().get(ExifTags.Base.Orientation, 1), Orientation())


def _check_jpeg_data(file: PngJpegFile, image: Image.Image) -> None:
    """Raise if the JPEG stream lacks data, which Pillow would fill with mid-grey."""
    stream = parse_jpeg(file.read_content())
    if stream.has_restart_intervals or image.getpixel((-1, -1)) in _MID_GREY_PIXELS:
        decode_jpeg(stream)


def _decode_png(file: PngJpegFile) -> tuple[RawPixels, Mask | None]:
    """Decode with libpng, which expands palette and transparency. Pillow is slower and leaves missing rows black."""
    # libpng logs warnings about ancillary chunks such as colour profiles, so it gets only those that define pixels.
    samples = imagecodecs.png_decode(PNG_SIGNATURE + file.read_png_chunks(b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"))
    if samples.ndim == 2:
        return samples, None
    channel_count = samples.shape[2]
    visible_mask = samples[..., -1] > 0 if channel_count in (2, 4) else None
    if channel_count == 2:
        return np.ascontiguousarray(samples[..., 0]), visible_mask
    if samples.itemsize == 1:
        return convert_to_grayscale(Image.fromarray(samples)), visible_mask
    return _convert_16_bits_to_grayscale(samples[..., :3]), visible_mask


def _convert_16_bits_to_grayscale(rgb_samples: NDArray[np.uint16]) -> NDArray[np.uint16]:
    """Return the luminance in 16 bits, which Pillow cannot. Raises FilmDeclinedError for a colour image."""
    shift = max(int(rgb_samples.max()).bit_length() - 8, 0)
    convert_to_grayscale(Image.fromarray((rgb_samples >> shift).astype(np.uint8)))  # for its colour check
    luminance = sum(rgb_samples[..., channel] * weight for channel, weight in enumerate(_LUMINANCE_WEIGHTS))
    return np.asarray(np.rint(luminance), np.uint16)


def _read_png_metadata(file: PngJpegFile, unloaded_image: Image.Image) -> Image.Image:
    """Return an empty image with the file's metadata. `getexif` on `unloaded_image` would decode its pixels."""
    image = Image.Image()
    image.info = unloaded_image.info
    if exif_chunk := file.read_png_chunks(b"eXIf"):  # It may follow the pixel data, which Pillow has not read.
        image.info["exif"] = exif_chunk[8:-4]  # without the length, type and CRC
    return image
