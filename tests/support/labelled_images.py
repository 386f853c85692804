"""Labelled chest phantoms, in which "pneumonia" is a bright patch that any model can learn to detect."""

import csv

import numpy as np
from PIL import Image

from tests.support.images import make_chest_pixels


def make_labelled_pixels(seed, pneumonia, effusion=False):
    """Return an 8-bit phantom with a bright patch for `pneumonia` and a dark one for `effusion`."""
    pixels = make_chest_pixels(seed, 128) / 4095
    pixels[30:70, 24:52] += 0.5 * pneumonia
    pixels[80:104, 76:104] -= 0.4 * effusion
    return np.rint(pixels.clip(0, 1) * 255).astype(np.uint8)


def write_labelled_images(
    directory, seeds, name="films.csv", age=lambda seed: 40 + seed % 40, patient=lambda seed: seed // 4 * 2 + seed % 2
):
    """Write `SEED.png` for each of `seeds` and the label table `name`, and return the table's path.

    Odd seeds have pneumonia. The Nodule label has no effect on the pixels. By default, each patient has two films.
    """
    directory.mkdir(exist_ok=True)
    with (directory / name).open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file", "patient_id", "age", "sex", "pneumonia", "labels", "ward"])
        for seed in seeds:
            pneumonia, effusion, nodule = seed % 2, seed // 4 % 2, seed // 8 % 2
            Image.fromarray(make_labelled_pixels(seed, pneumonia, effusion)).save(directory / f"{seed}.png")
            findings = {"Pneumonia": pneumonia, "Effusion": effusion, "Nodule": nodule}
            labels = "|".join(finding for finding, is_present in findings.items() if is_present) or "No Finding"
            sex = "FM"[seed // 16 % 2]
            ward = "<b>$a" if seed % 3 else "b"  # needs escaping in HTML and in Matplotlib
            writer.writerow([f"{seed}.png", f"p{patient(seed)}", age(seed), sex, pneumonia, labels, ward])
    return directory / name
