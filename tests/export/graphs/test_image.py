"""The image graph for each device against transformers, on the CPU provider, with seeded random weights."""

import weakref

import pytest
import torch
from transformers import SiglipConfig, SiglipModel

from cxrd_export.graphs import quantisation
from cxrd_export.graphs.image import write_image_graph
from cxrd_export.loaders.medimageinsight import load_medimageinsight
from cxrd_export.loaders.pretrained import load_siglip
from cxrd_export.loaders.towers import ImageTower
from cxrd_models.errors import ExportError
from cxrd_models.runtime import providers
from cxrd_models.scoring.encoders import IMAGE_GRAPH_FILENAME, ImageEncoder
from tests.support.graphs import add_noise_to_biases_and_gains, embed_with_pytorch, resize_images
from tests.support.labelled_images import make_labelled_pixels
from tests.support.medimageinsight import get_tiny_weights_directory
from tests.support.weights import save_siglip

pytestmark = pytest.mark.slow

IMAGES = [make_labelled_pixels(0, pneumonia=False), make_labelled_pixels(1, pneumonia=True)]


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    """As in MedSigLIP, the head size and the hidden size are not multiples of the int8 block size."""
    weights_directory = save_siglip(tmp_path_factory.mktemp("siglip"))
    config = SiglipConfig.from_pretrained(weights_directory)
    config.vision_config.update({"hidden_size": 96, "num_attention_heads": 4, "intermediate_size": 176})
    SiglipModel(config).save_pretrained(weights_directory)
    encoder = load_siglip(weights_directory)
    add_noise_to_biases_and_gains(encoder.model)
    return encoder


@pytest.fixture(scope="module")
def davit():
    return load_medimageinsight(get_tiny_weights_directory())


@pytest.fixture(scope="module", params=["siglip", "davit"])
def encoder(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def expected(encoder):
    return embed_with_pytorch(encoder, IMAGES)


def export_and_embed(encoder, output_directory, precision, device):
    write_image_graph(encoder, IMAGES[:1], output_directory / IMAGE_GRAPH_FILENAME, precision, device)
    return ImageEncoder(output_directory, "cpu", encoder.image_size, encoder.resampling).embed_batch(IMAGES)


@pytest.mark.parametrize("device", ["cpu", "cuda", "tensorrt"])
def test_image_graph_matches_pytorch_in_fp32(encoder, expected, tmp_path, device):
    actual = export_and_embed(encoder, tmp_path, "fp32", device)

    assert abs(actual - expected).max() < 1e-4
    assert abs(expected[0] - expected[1]).max() > 1e-3  # the tolerance tells the images apart


def test_patch_features_match_pytorch(encoder, tmp_path):
    write_image_graph(encoder, [], tmp_path / IMAGE_GRAPH_FILENAME, "fp32", "cpu")
    tower, images = ImageTower(encoder), torch.from_numpy(resize_images(encoder, IMAGES[:1]))

    _, actual = ImageEncoder(tmp_path, "cpu", encoder.image_size, encoder.resampling).embed_with_patches(IMAGES[0])

    (expected,) = encoder.get_image_outputs((images.unsqueeze(1) / 255 - tower.mean) / tower.std).patch_features
    assert actual == pytest.approx(expected.numpy(), abs=1e-3)


def test_int8_rotation_and_smoothing_are_exact_without_rounding(encoder, expected, tmp_path, monkeypatch):
    def skip_quantisation(graph, x, mean):
        return quantisation.QuantisedActivations(x, row_scales="")

    def add_float_matmul(graph, activations, weight, bias):
        product = graph.add_node("MatMul", activations.values, weight.T)
        return product if bias is None else graph.add_node("Add", product, bias)

    monkeypatch.setattr(quantisation, "quantise_activations", skip_quantisation)
    monkeypatch.setattr(quantisation, "add_quantised_matmul", add_float_matmul)

    assert abs(export_and_embed(encoder, tmp_path, "int8", "cpu") - expected).max() < 2e-4


@pytest.mark.parametrize(("stage_index", "pre_norm"), [(0, True), (2, False)])
def test_davit_graph_rejects_unsupported_norm_position(davit, tmp_path, monkeypatch, stage_index, pre_norm):
    monkeypatch.setattr(davit.model.image_encoder.convs[stage_index], "pre_norm", pre_norm)

    with pytest.raises(ExportError, match="PATCH_PRENORM"):
        write_image_graph(davit, [], tmp_path / IMAGE_GRAPH_FILENAME, "fp32", "cpu")


def test_tensorrt_enables_fp16_only_for_graph_written_in_fp16(siglip, tmp_path):
    graph_path = tmp_path / IMAGE_GRAPH_FILENAME
    for precision, expected_option in (("fp16", "True"), ("fp32", "False")):
        write_image_graph(siglip, [], graph_path, precision, "tensorrt")

        _, tensorrt_options = providers.configure_gpu(graph_path, "tensorrt", {}, tmp_path)[0]
        assert tensorrt_options["trt_fp16_enable"] == expected_option


def test_image_encoder_frees_session_without_garbage_collection(siglip, tmp_path):
    write_image_graph(siglip, [], tmp_path / IMAGE_GRAPH_FILENAME, "fp32", "cpu")
    onnx_encoder = ImageEncoder(tmp_path, "cpu", siglip.image_size, siglip.resampling)
    onnx_encoder.embed_image(IMAGES[0])
    session_reference = weakref.ref(onnx_encoder.get_session(1))

    del onnx_encoder

    assert session_reference() is None
