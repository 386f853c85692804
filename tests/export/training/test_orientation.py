import numpy as np
import pytest
from numpy.testing import assert_allclose

from cxrd_models.films.orientation_model import THUMBNAIL_SIDE, run_network
from tests.support.labelled_images import write_labelled_images


@pytest.mark.slow
def test_numpy_inference_matches_trained_network(tmp_path):
    import torch

    from cxrd_export.training import orientation

    films = orientation.load_films([str(write_labelled_images(tmp_path, range(8)))])
    network = orientation.train_network(films, step_count=4)
    weights = [array.astype(np.float32) for array in orientation.list_weights(network)]
    thumbnails = torch.randn(4, 1, THUMBNAIL_SIDE, THUMBNAIL_SIDE)

    outputs = run_network(thumbnails[:, 0].numpy(), list(zip(weights[::2], weights[1::2], strict=True)))

    expected = network(thumbnails).detach().numpy()
    assert np.ptp(expected, axis=0).min() > 1e-3
    assert_allclose(outputs, expected, atol=2e-4)
