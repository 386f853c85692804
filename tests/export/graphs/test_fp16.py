"""The GPU graphs without a GPU: each node runs alone on the CPU provider, so its output is rounded to fp16."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from huggingface_hub import snapshot_download
from onnx import helper, numpy_helper
from tokenizers import Tokenizer

from cxrd_export.graphs.image import write_image_graph
from cxrd_export.graphs.t5 import write_t5_graphs
from cxrd_export.loaders.medimageinsight import load_medimageinsight
from cxrd_export.loaders.pretrained import SIGLIP_FILES, T5_FILES, load_siglip, load_t5
from cxrd_export.samples import load_chest_images
from cxrd_models.drafting.generator import ATTENTION_MASK_VALUE, CHUNK_TOKENS, DECODER_FILE, ENCODER_FILE
from cxrd_models.scoring.encoders import IMAGE_GRAPH_FILENAME
from tests.support.graphs import (
    compute_max_cosine_distance,
    compute_max_total_variation,
    embed_with_pytorch,
    predict_with_pytorch,
    resize_images,
)
from tests.support.medimageinsight import get_tiny_weights_directory

pytestmark = pytest.mark.slow

FP16_MAX = float(np.finfo(np.float16).max)


def run_node_by_node(graph_path, **inputs):
    """Return the graph's nodes, and every value by name. Given a whole graph, the CPU provider would use fp32."""
    model = onnx.load(graph_path)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer} | inputs
    for node in model.graph.node:
        node_inputs = {name: values[name] for name in node.input if name}
        input_infos = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in node_inputs.items()
        ]
        output_infos = [helper.make_empty_tensor_value_info(name) for name in node.output]
        graph = helper.make_graph([node], node.name, input_infos, output_infos)
        node_model = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
        session = ort.InferenceSession(node_model.SerializeToString(), options, ["CPUExecutionProvider"])
        values.update(zip(node.output, session.run(None, node_inputs), strict=True))
    return model.graph.node, values


@pytest.fixture(scope="module", params=["siglip", "medimageinsight"])
def encoder(request):
    if request.param == "medimageinsight":
        return load_medimageinsight(get_tiny_weights_directory())
    return load_siglip(Path(snapshot_download("google/siglip-base-patch16-224", allow_patterns=SIGLIP_FILES)))


@pytest.fixture(scope="module")
def images():
    return load_chest_images()[:2]


@pytest.fixture(scope="module")
def expected_embeddings(encoder, images):
    return embed_with_pytorch(encoder, images)


@pytest.mark.parametrize("device", ["cuda", "tensorrt"])
def test_image_graph_matches_pytorch_with_fp16_rounding(encoder, images, expected_embeddings, tmp_path, device):
    write_image_graph(encoder, [], tmp_path / IMAGE_GRAPH_FILENAME, "fp16", device)

    nodes, values = run_node_by_node(tmp_path / IMAGE_GRAPH_FILENAME, pictures=resize_images(encoder, images))

    assert compute_max_cosine_distance(values["embeddings"], expected_embeddings) < 1e-4
    has_fused_operators = any(node.domain for node in nodes)
    assert has_fused_operators == (device == "cuda")
    # Any other broadcast makes CUDA copy pointers from the host, which a captured CUDA graph must not do.
    for node in nodes:
        if node.op_type == "MatMul":
            left_batch_shape, right_batch_shape = (values[name].shape[:-2] for name in node.input)
            assert right_batch_shape in ((), left_batch_shape)


def test_flan_t5_matches_pytorch_with_fp16_rounding_although_one_layer_exceeds_fp16(tmp_path):
    weights_directory = Path(snapshot_download("google/flan-t5-small", allow_patterns=T5_FILES))
    model, tokenizer = load_t5(weights_directory), Tokenizer.from_file(str(weights_directory / "tokenizer.json"))
    prompt = "Summarise. Findings: Small left effusion. The heart is of normal size. Impression:"
    prompt_tokens, target_tokens = tokenizer.encode(prompt).ids, tokenizer.encode("Small left effusion.").ids
    write_t5_graphs(model, tmp_path, "fp16", "cuda")

    def run_graph(filename, tokens, key_count, **inputs):
        positions, chunk_starts = np.arange(len(tokens))[:, np.newaxis], np.arange(0, key_count, CHUNK_TOKENS)
        inputs |= {"tokens": np.array([tokens]), "places": positions, "chunks": chunk_starts}
        return run_node_by_node(tmp_path / filename, **inputs)

    padded_length = 2 * CHUNK_TOKENS
    padded_tokens = prompt_tokens + [0] * (padded_length - len(prompt_tokens))
    padding = np.zeros((1, 1, 1, padded_length), np.float32)
    padding[..., len(prompt_tokens) :] = ATTENTION_MASK_VALUE
    encoder_nodes, encoder_values = run_graph(ENCODER_FILE, padded_tokens, padded_length, padding=padding)

    decoder_inputs = {"padding": padding.repeat(len(target_tokens), axis=2)}
    empty_cache = np.zeros((CHUNK_TOKENS, model.config.num_heads * model.config.d_kv), np.float16)
    for name, array in encoder_values.items():
        if name.startswith("prompt_"):
            decoder_inputs[name] = array
            decoder_inputs[name.removeprefix("prompt_")] = empty_cache
    _, decoder_values = run_graph(DECODER_FILE, [0, *target_tokens[:-1]], CHUNK_TOKENS, **decoder_inputs)

    actual = torch.from_numpy(decoder_values["logits"]).softmax(dim=-1).numpy()
    assert compute_max_total_variation(actual, predict_with_pytorch(model, prompt_tokens, target_tokens)) < 0.02
    products = [encoder_values[node.output[0]] for node in encoder_nodes if node.op_type == "MatMul"]
    assert max(float(abs(product).max()) for product in products) > FP16_MAX
