"""Small synthetic chest films with a fictitious patient identity."""

from pathlib import Path

import numpy as np
from pydicom import Dataset, FileMetaDataset
from pydicom.uid import ComputedRadiographyImageStorage, ExplicitVRLittleEndian, generate_uid


def make_chest_pixels(seed=0, size=(256, 240)):
    """Return a 12-bit MONOCHROME2 chest phantom as uint16. `size` is one side or (rows, columns)."""
    rows, columns = (size, size) if isinstance(size, int) else size
    rng = np.random.default_rng(seed)
    y, x = np.ogrid[-1 : 1 : rows * 1j, -1 : 1 : columns * 1j]

    def draw_ellipse(centre_x, centre_y, radius_x, radius_y):
        return 1 / (1 + (((x - centre_x) / radius_x) ** 2 + ((y - centre_y) / radius_y) ** 2) ** 3)

    torso = draw_ellipse(0, 0.1, 0.88, 1.2)
    lungs = draw_ellipse(-0.38, -0.05, 0.28, 0.6) + draw_ellipse(0.38, -0.05, 0.28, 0.6)
    ribs = 0.06 * np.sin(28 * y + 9 * x**2)
    heart = draw_ellipse(0.12, 0.25, 0.26, 0.24)
    intensity = 0.08 + 0.7 * torso - lungs * (0.45 + ribs) + 0.15 * heart
    for _ in range(4):
        opacity = rng.uniform(0.05, 0.3)
        centre, radii = rng.uniform(-0.5, 0.5, 2), rng.uniform(0.1, 0.3, 2)
        intensity += opacity * lungs * draw_ellipse(*centre, *radii)
    intensity += rng.normal(0, 0.008, intensity.shape)
    return np.rint(intensity.clip(0, 1) * 4095).astype(np.uint16)


def make_chest_film(seed=0, *, pixels=None, **attributes):
    """Return a PA chest CR with new UIDs that passes the filters. An attribute passed as None is deleted.

    `pixels` replaces the phantom. It may be 8 or 16 bits, signed or unsigned, grayscale or RGB.
    """
    pixels = make_chest_pixels(seed) if pixels is None else pixels
    film = Dataset()
    film.file_meta = FileMetaDataset()
    film.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    photometric = "RGB" if pixels.ndim == 3 else "MONOCHROME2"
    film.set_pixel_data(pixels, photometric, 8 if pixels.itemsize == 1 else 12, generate_instance_uid=False)
    defaults = {
        "SOPClassUID": ComputedRadiographyImageStorage,
        "SOPInstanceUID": generate_uid(),
        "StudyInstanceUID": generate_uid(),
        "SeriesInstanceUID": generate_uid(),
        "PatientName": f"Phantom^Number{seed}",
        "PatientID": f"PHANTOM{seed:04}",
        "PatientBirthDate": "19700304",
        "PatientSex": "F",
        "StudyDate": "20240506",
        "StudyTime": "070809",
        "StudyID": "1",
        "AccessionNumber": f"ACC{seed:06}",
        "ReferringPhysicianName": "",
        "Modality": "CR",
        "Manufacturer": "Phantom Imaging",
        "SeriesNumber": 1,
        "InstanceNumber": 1,
        "BodyPartExamined": "CHEST",
        "ViewPosition": "PA",
        "PatientOrientation": ["L", "F"],
    }
    for keyword, value in (defaults | attributes).items():
        if value is not None:
            setattr(film, keyword, value)
        elif keyword in film:
            delattr(film, keyword)
    film.file_meta.MediaStorageSOPClassUID = film.get("SOPClassUID", defaults["SOPClassUID"])
    film.file_meta.MediaStorageSOPInstanceUID = film.get("SOPInstanceUID", defaults["SOPInstanceUID"])
    return film


def save_dataset(dataset, path):
    """Write a Part 10 file, creating its directory, and return its path."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path
