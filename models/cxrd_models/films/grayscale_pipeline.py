"""The grayscale pipeline of PS3.3 C.11. It is evaluated once per possible raw pixel value, not once per pixel."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydicom import Dataset

from cxrd_models.dicom.attributes import get_code_string, get_first_number, get_items, get_numbers, get_values
from cxrd_models.films.parallel import map_row_bands
from cxrd_models.films.pixel_arrays import Mask, RawPixels, Subimage
from cxrd_models.films.pixel_decoding import StoredPixels
from cxrd_models.films.shutters import build_shutter_mask

LookupTable = NDArray[np.float64]  # indexed by raw pixel value

NO_WINDOW_NOTE = "no usable VOI LUT or window; the picture's own range is used"
_IGNORED_VOI_NOTE = "a VOI LUT or window is malformed or misses the pixel values; ignored"
_MAX_CLIPPED_FRACTION = 0.9  # A VOI transform that maps more of the pixels to black or white is ignored.
_MAX_VOI_ALTERNATIVES = 8
_HALF_GREY_LEVEL = 1 / 510


@dataclass(frozen=True)
class GrayscaleMapping:
    """Raw pixels with the lookup table that gives their display brightness, before any rounding."""

    raw_pixels: RawPixels
    brightness: LookupTable  # from 0 to 1; NaN for padding values
    histogram: NDArray[np.int64]  # the number of visible pixels of each raw value; 0 for padding values
    visible_mask: Mask | None

    def render_pixels(self, brightness: LookupTable) -> NDArray[np.uint8]:
        """Map the raw pixels through `brightness` to 8 bits. Padding and hidden pixels become black."""
        # Rounding to 6 decimals first stops floating-point error from deciding ties, so equal films render equally.
        table = np.rint(np.round(np.nan_to_num(brightness).clip(0, 1) * 255, 6)).astype(np.uint8)
        pixel_array = np.empty(self.raw_pixels.shape, np.uint8)

        def render_bands(bands: list[slice]) -> None:
            for band in bands:
                pixel_array[band] = table.take(self.raw_pixels[band])

        map_row_bands(render_bands, pixel_array.shape)
        if self.visible_mask is not None:
            pixel_array *= self.visible_mask
        return pixel_array


@dataclass(frozen=True)
class DecodedImage:
    """Raw pixels before the VOI transform is selected, which depends on the histogram of the part that is used."""

    raw_pixels: RawPixels
    visible_mask: Mask | None
    is_padding: Mask  # indexed by raw pixel value
    compute_brightness: Callable[[NDArray[np.int64], list[str]], LookupTable]  # from a histogram; it appends notes

    def build_mapping(self, notes: list[str], subimage: Subimage = np.s_[:, :]) -> GrayscaleMapping:
        """Map `subimage` as if it were the whole image. Ignored header values are added to `notes`."""
        raw_pixels = self.raw_pixels[subimage]
        visible_mask = None if self.visible_mask is None else self.visible_mask[subimage]
        histogram = _compute_histogram(raw_pixels, visible_mask, len(self.is_padding))
        histogram[self.is_padding] = 0
        brightness = np.where(self.is_padding, np.nan, self.compute_brightness(histogram, notes))
        return GrayscaleMapping(raw_pixels, brightness, histogram, visible_mask)


class _LutOutput(NamedTuple):
    values: LookupTable
    range_maximum: int


def build_linear_image(raw_pixels: RawPixels, visible_mask: Mask | None) -> DecodedImage:
    """Map the full range of the pixel type linearly to brightness, as for PNG and JPEG files."""
    brightness = np.linspace(0, 1, 1 << (8 * raw_pixels.itemsize))
    return DecodedImage(raw_pixels, visible_mask, np.zeros(len(brightness), np.bool_), lambda *_: brightness)


def build_dicom_image(header: Dataset, stored: StoredPixels, notes: list[str]) -> DecodedImage:
    """Apply shutters, padding, the modality and VOI transforms and polarity. Ignored values are added to `notes`."""
    visible_mask = build_shutter_mask(header, stored.raw_pixels.shape, notes)
    modality_values = _apply_modality_transform(header, stored.value_table, notes)
    is_padding = _find_padding_values(header, stored.value_table)
    compute_brightness = partial(_compute_dicom_brightness, header, modality_values)
    return DecodedImage(stored.raw_pixels, visible_mask, is_padding, compute_brightness)


def _compute_dicom_brightness(
    header: Dataset, modality_values: LookupTable, histogram: NDArray[np.int64], notes: list[str]
) -> LookupTable:
    brightness = _apply_voi_transform(header, modality_values, histogram, notes)
    is_inverted = get_code_string(header, "PhotometricInterpretation") == "MONOCHROME1"
    # MONOCHROME1 with INVERSE describes one inversion, not two.
    if get_code_string(header, "PresentationLUTShape") == ("IDENTITY" if is_inverted else "INVERSE"):
        notes.append("Presentation LUT Shape contradicts Photometric Interpretation; followed the latter")
    if get_items(header, "PresentationLUTSequence"):
        notes.append("a Presentation LUT Sequence is not supported; ignored")
    return 1 - brightness if is_inverted else brightness


def _compute_histogram(raw_pixels: RawPixels, visible_mask: Mask | None, bin_count: int) -> NDArray[np.int64]:
    if raw_pixels.itemsize == 1:  # Pillow counts bytes three times as fast as NumPy.
        mask_image = None if visible_mask is None else Image.fromarray(visible_mask.view(np.uint8))
        return np.array(Image.fromarray(raw_pixels).histogram(mask_image)[:bin_count])

    def count_bands(bands: list[slice]) -> NDArray[np.int64]:
        counts = np.zeros(bin_count, np.int64)
        for band in bands:
            visible_pixels = raw_pixels[band].ravel() if visible_mask is None else raw_pixels[band][visible_mask[band]]
            np.add.at(counts, visible_pixels.astype(np.intp), 1)
        return counts

    return sum(map_row_bands(count_bands, raw_pixels.shape), np.zeros(bin_count, np.int64))


def _cast_to_16_bits(number: float, is_signed: bool) -> int:
    """Reinterpret a value whose VR is US or SS depending on context, whichever of the two the writer chose."""
    offset = 0x8000 if is_signed else 0
    return (int(number) + offset) % 0x10000 - offset


def _find_padding_values(header: Dataset, value_table: NDArray[np.int64]) -> Mask:
    padding_value = get_numbers(header, "PixelPaddingValue")[:1]
    if not padding_value:
        return np.zeros(len(value_table), np.bool_)
    range_limit = get_numbers(header, "PixelPaddingRangeLimit")[:1]
    bounds = [_cast_to_16_bits(bound, value_table.min() < 0) for bound in padding_value + range_limit]
    return (value_table >= min(bounds)) & (value_table <= max(bounds))


def _apply_modality_transform(header: Dataset, value_table: NDArray[np.int64], notes: list[str]) -> LookupTable:
    """Apply the Modality LUT, or else Rescale Slope and Intercept."""
    if lut_items := get_items(header, "ModalityLUTSequence"):
        if output := _apply_lut(header, lut_items[0], value_table.astype(np.float64)):
            return output.values
        notes.append("the Modality LUT is malformed; ignored")
    slope = get_first_number(header, "RescaleSlope", 1.0)
    intercept = get_first_number(header, "RescaleIntercept", 0.0)
    if not (1e-9 < abs(slope) < 1e9 and abs(intercept / slope) < 1e9):
        notes.append("Rescale Slope or Intercept would flatten the picture; ignored")
        slope, intercept = 1.0, 0.0
    return value_table * slope + intercept


def _apply_voi_transform(
    header: Dataset, values: LookupTable, histogram: NDArray[np.int64], notes: list[str]
) -> LookupTable:
    """Apply the first usable VOI LUT, or else the first usable window, or else scale the full range to 0-1."""
    for brightness in _iter_voi_outputs(header, values):
        if brightness is not None and not _is_mostly_clipped(brightness, histogram):
            return brightness
        if _IGNORED_VOI_NOTE not in notes:
            notes.append(_IGNORED_VOI_NOTE)
    notes.append(NO_WINDOW_NOTE)
    return (values - float(values.min())) / (float(np.ptp(values)) or 1)


def _is_mostly_clipped(brightness: LookupTable, histogram: NDArray[np.int64]) -> bool:
    is_grey = (brightness > brightness.min() + _HALF_GREY_LEVEL) & (brightness < brightness.max() - _HALF_GREY_LEVEL)
    return bool(histogram[is_grey].sum() <= (1 - _MAX_CLIPPED_FRACTION) * histogram.sum())


def _iter_voi_outputs(header: Dataset, values: LookupTable) -> Iterator[LookupTable | None]:
    """Yield `values` through each VOI LUT and then each window, or None for one that is malformed."""
    for item in get_items(header, "VOILUTSequence")[:_MAX_VOI_ALTERNATIVES]:
        output = _apply_lut(header, item, values)
        yield output.values / output.range_maximum if output else None
    centers = get_numbers(header, "WindowCenter")[:_MAX_VOI_ALTERNATIVES]
    for center, width in zip(centers, get_numbers(header, "WindowWidth"), strict=False):
        yield _apply_window(values, center, width, get_code_string(header, "VOILUTFunction"))


def _apply_window(values: LookupTable, center: float, width: float, function: str) -> LookupTable | None:
    """Apply a window as in PS3.3 C.11.2.1.2 and C.11.2.1.3. Return None if `width` is too small."""
    if function not in ("SIGMOID", "LINEAR_EXACT"):
        center, width = center - 0.5, width - 1
    if width <= 0:
        return None
    with np.errstate(over="ignore"):
        offsets = (values - center) / width
        return 1 / (1 + np.exp(-4 * offsets)) if function == "SIGMOID" else (offsets + 0.5).clip(0, 1)


def _apply_lut(header: Dataset, item: Dataset, values: LookupTable) -> _LutOutput | None:
    """Map `values` through the Modality or VOI LUT in `item`. Return None if the LUT is malformed."""
    descriptor = get_numbers(item, "LUTDescriptor")
    lut_data = get_values(item, "LUTData")
    if len(descriptor) != 3 or not lut_data:
        return None
    declared_entry_count, first_mapped_value, bits_per_entry = descriptor
    if not 1 <= bits_per_entry <= 16:
        return None
    entry_count = _cast_to_16_bits(declared_entry_count, is_signed=False) or 0x10000
    if isinstance(lut_data[0], bytes):
        _, is_little_endian = header.original_encoding
        entries = np.frombuffer(lut_data[0], ">u2" if is_little_endian is False else "<u2", len(lut_data[0]) // 2)
    else:
        words = [_cast_to_16_bits(number, is_signed=False) for number in get_numbers(item, "LUTData")]
        entries = np.array(words, np.uint16)
    if bits_per_entry <= 8 and len(entries) == (entry_count + 1) // 2:  # Each word packs two entries.
        entries = entries.astype("<u2").view(np.uint8)
    if len(entries) < entry_count:
        return None
    indices = (values - _cast_to_16_bits(first_mapped_value, values.min() < 0)).clip(0, entry_count - 1)
    # Some LUTs have entries wider than their descriptor declares.
    output_bits = max(int(bits_per_entry), int(entries.max()).bit_length())
    return _LutOutput(entries[indices.astype(np.intp)].astype(np.float64), (1 << output_bits) - 1)
