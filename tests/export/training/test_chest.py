"""Training of the starter's image tower, from real ImageNet weights, for a few steps."""

import csv

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import avg_pool2d, normalize

from cxrd_export.loaders.chest_network import PIXEL_MEAN, PIXEL_STD
from cxrd_export.training.chest import trainer
from cxrd_export.training.chest.augmentation import Augmenter
from cxrd_export.training.chest.dataset import load_films, read_rows
from cxrd_export.training.chest.prompt_space import PromptSpace
from cxrd_models.scoring.observations import OBSERVATIONS, PNEUMONIA
from tests.support.images import make_chest_pixels

CPU = torch.device("cpu")
COLUMNS = ["file", "source", "patient_id", "view", "pneumonia", "rsna_class", "labels", "boxes", "origin"]
ROWS = [
    ["film.png", "nih", "1", "AP", "1", "opacity", "Effusion", '[["Lung Opacity", 0.1, 0.5, 0.3, 0.3]]', "reduced"],
    ["film.png", "nih", "2", "PA", "0", "normal", "Effusion", "", "reduced"],
    ["film.png", "nih", "3", "PA", "0", "other", "Cardiomegaly", "", "original"],
    ["film.png", "nih", "4", "AP", "", "", "Effusion", "", "original"],
]


@pytest.fixture(scope="module")
def films(tmp_path_factory):
    directory = tmp_path_factory.mktemp("films")
    Image.fromarray(make_chest_pixels()).save(directory / "film.png")
    with (directory / "films.csv").open("w") as file:
        csv.writer(file).writerows([COLUMNS, *ROWS])
    return load_films(read_rows([directory / "films.csv"]))


@pytest.fixture(scope="module")
def space(starter_bundle):
    return PromptSpace.load(starter_bundle / "scorer")


@pytest.mark.slow
def test_radiologists_reading_outranks_mined_label(films):
    effusion, pneumonia = OBSERVATIONS.index("Pleural Effusion"), OBSERVATIONS.index(PNEUMONIA)

    assert films.label_weights[:, effusion].tolist() == [1, 0, 1, 1]
    assert films.labels[:3, pneumonia].tolist() == [1, 0, 0]
    assert 0 < films.labels[3, pneumonia] < 1
    assert np.nan_to_num(films.masks.max(axis=(1, 2)), nan=-1).tolist() == [1, 0, 0, -1]


@pytest.mark.slow
def test_augmentation_moves_mask_with_image():
    torch.manual_seed(0)
    masks = torch.zeros(12, 1, 128, 128)
    masks[..., 30:80, 15:55] = 1

    images, moved_masks = Augmenter(CPU).augment_batch(0.1 + 0.8 * masks, masks)

    cells = avg_pool2d(images, 16)
    assert cells[moved_masks > 0.9].mean() > cells[moved_masks < 0.1].mean() + 0.5
    assert len({tuple(mask.flatten().tolist()) for mask in moved_masks}) == len(masks)


def test_each_coordinate_moves_only_its_own_logit(space):
    logit_count = len(space.directions)

    assert space.directions @ space.basis == pytest.approx(np.eye(logit_count, space.basis.shape[1]), abs=0.06)
    assert space.directions @ space.origin == pytest.approx(0, abs=1e-6)


def test_saved_tower_gives_logits_of_trained_network(films, space, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_OUTLIER_COUNT", 30)
    monkeypatch.setattr(trainer, "_FILMS_PER_BATCH", 2)
    images = torch.from_numpy(films.pixels[:1, None]) / 255

    model = trainer.Trainer(films, space, CPU).train_network(2, tmp_path).eval()

    features, _ = model.build_image_tower().eval()((images - PIXEL_MEAN) / PIXEL_STD)
    logits = normalize(features).numpy(force=True) @ space.directions.T
    assert logits == pytest.approx(model(images).logits.numpy(force=True), abs=1e-3)
