import numpy as np
import pytest
from PIL import Image

from cxrd_models.films import resize_to_square


@pytest.mark.parametrize("shape", [(3000, 2500), (1024, 1024), (224, 224), (100, 900), (224, 3000)])
@pytest.mark.parametrize("resampling", [Image.Resampling.BICUBIC, Image.Resampling.BILINEAR, Image.Resampling.BOX])
def test_resize_to_square_equals_pillow_resize(shape, resampling):
    non_contiguous_pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)[:, ::-1]
    expected = Image.fromarray(non_contiguous_pixels).resize((224, 224), resampling)
    assert resize_to_square(non_contiguous_pixels, 224, resampling) == expected
