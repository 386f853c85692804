"""PyTorch reference outputs for exported graphs, and the distances that compare the two."""

import numpy as np
import torch

from cxrd_export.loaders.towers import ImageTower
from cxrd_models.scoring.encoders import resize_to_batch


def resize_images(encoder, images):
    return np.concatenate([resize_to_batch(image, encoder.image_size, encoder.resampling) for image in images])


@torch.no_grad()
def embed_with_pytorch(encoder, images):
    return ImageTower(encoder)(torch.from_numpy(resize_images(encoder, images))).numpy()


@torch.no_grad()
def predict_with_pytorch(t5_model, prompt_tokens, target_tokens):
    """Return the next-token distribution at each of `target_tokens`."""
    output = t5_model(input_ids=torch.tensor([prompt_tokens]), labels=torch.tensor([target_tokens]))
    return output.logits[0].softmax(dim=-1).numpy()


def compute_max_cosine_distance(actual, expected):
    return abs(1 - (np.asarray(actual) * expected).sum(axis=-1)).max()


def compute_max_total_variation(actual, expected):
    return abs(actual - expected).sum(axis=1).max() / 2


@torch.no_grad()
def add_noise_to_biases_and_gains(model):
    """A new model's biases are 0 and its gains 1, so a graph that omitted them would still match it."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.2 * torch.randn_like(parameter)
    return model.eval().requires_grad_(False)
