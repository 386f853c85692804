"""Which precision export selects, and what it does when a graph fails the parity check."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, numpy_helper

from cxrd_export import drafter, scorer
from cxrd_export.export import export_bundle, export_recipe
from cxrd_export.loaders.pretrained import load_siglip, load_t5
from cxrd_export.loaders.towers import ImageTower
from cxrd_export.precision import list_candidate_precisions, select_precision
from cxrd_export.recipe import ModelRecipe, read_recipe
from cxrd_models.analysis import Analyzer
from cxrd_models.bundle.reader import Bundle
from cxrd_models.drafting.generator import DECODER_FILE, ENCODER_FILE
from cxrd_models.errors import DeviceError, ExportError
from cxrd_models.runtime import SATURATION_PROBE_FILE, is_provider_installed
from cxrd_models.scoring.encoders import IMAGE_GRAPH_FILENAME, TEXT_GRAPH_FILENAME


def corrupt_weights(graph_path):
    model = onnx.load(graph_path)
    for tensor in model.graph.initializer:
        if tensor.dims and tensor.dims[-1] > 4 and tensor.data_type == TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * 2, tensor.name))
    onnx.save(model, graph_path)


def corrupt_exported_graph(monkeypatch, graph_filename, corrupted_precisions):
    """Make export write wrong weights into one graph, as a faulty converter might."""

    def select_with_corruption(model_name, directory, candidates, write_graphs, measure_parity):
        def write_corrupted_graphs(precision):
            write_graphs(precision)
            if precision in corrupted_precisions and (directory / graph_filename).exists():
                corrupt_weights(directory / graph_filename)

        return select_precision(model_name, directory, candidates, write_corrupted_graphs, measure_parity)

    for module in (scorer, drafter):
        monkeypatch.setattr(module, "select_precision", select_with_corruption)


@pytest.mark.parametrize("graph_filename", [IMAGE_GRAPH_FILENAME, TEXT_GRAPH_FILENAME, ENCODER_FILE, DECODER_FILE])
def test_export_writes_no_bundle_if_graph_fails_parity(tiny_bundle, tmp_path, monkeypatch, graph_filename):
    corrupt_exported_graph(monkeypatch, graph_filename, ["int8", "fp32"])
    scorer_source = Bundle(tiny_bundle) if graph_filename in (ENCODER_FILE, DECODER_FILE) else None

    with pytest.raises(ExportError, match="fails the parity check"):
        export_recipe(read_recipe(str(tiny_bundle)), tmp_path / "bundle", "cpu", copy_scorer_from=scorer_source)

    assert not any(tmp_path.iterdir())


def test_export_falls_back_to_fp32_only_for_model_that_fails_parity_in_int8(tiny_bundle, tmp_path, monkeypatch):
    corrupt_exported_graph(monkeypatch, IMAGE_GRAPH_FILENAME, ["int8"])

    manifest = export_bundle(str(tiny_bundle), tmp_path / "bundle").manifest

    assert (manifest.scorer.precision, manifest.drafter.precision) == ("fp32", "int8")
    assert manifest.scorer.image_parity.value < 1e-4
    probe_paths = [path for path in manifest.files if path.endswith(SATURATION_PROBE_FILE)]
    assert probe_paths == [f"drafter/{SATURATION_PROBE_FILE}"]


@pytest.mark.parametrize(
    ("family", "factor_by_parameter", "expected"),
    [
        ("t5", {"DenseReluDense.wo.weight": 1e6}, "fp16"),
        ("t5", {"SelfAttention.o.weight": 1e5}, "fp32"),
        ("t5", {"SelfAttention.q.weight": 300, "SelfAttention.k.weight": 300}, "fp32"),
        ("siglip", {}, "fp16"),
        ("siglip", {"position_embedding.weight": 1e5}, "fp32"),
        ("siglip", {"q_proj.weight": 300, "k_proj.weight": 300}, "fp32"),
        ("siglip", {"head.probe": 1e3, "attention.in_proj_weight": 30}, "fp32"),
    ],
)
def test_model_stays_in_fp32_if_layer_sum_or_score_nears_fp16_limit(
    tiny_weights, family, factor_by_parameter, expected
):
    if family == "t5":
        model = load_t5(tiny_weights / family)
        tokens = torch.arange(3, 40)[np.newaxis]
        inputs = {"input_ids": tokens, "labels": tokens}
    else:
        model = ImageTower(load_siglip(tiny_weights / family))
        inputs = {"images": torch.linspace(0, 255, 64 * 64).view(1, 64, 64)}
    for name, parameter in model.named_parameters():
        for suffix, factor in factor_by_parameter.items():
            if name.endswith(suffix):
                parameter *= factor

    with torch.no_grad():
        candidates = list_candidate_precisions(ModelRecipe(source=family), "cuda", model, lambda: model(**inputs))

    assert candidates[0] == expected


@pytest.mark.skipif(is_provider_installed("cuda"), reason="needs the CPU build of ONNX Runtime")
@pytest.mark.parametrize("device", ["cuda", "tensorrt"])
def test_gpu_bundle_is_fp16_and_does_not_run_on_cpu(tiny_bundle, tmp_path, device):
    bundle = export_bundle(str(tiny_bundle), tmp_path / "bundle", device)

    manifest = bundle.manifest
    assert (manifest.scorer.precision, manifest.drafter.precision) == ("fp16", "fp16")
    assert manifest.drafter.parity.device == "cpu"
    fp16_graph_filenames = {
        path.name
        for path in bundle.path.rglob("*.onnx")
        if any(tensor.data_type == TensorProto.FLOAT16 for tensor in onnx.load(path).graph.initializer)
    }
    assert fp16_graph_filenames == {IMAGE_GRAPH_FILENAME, ENCODER_FILE, DECODER_FILE}
    with pytest.raises(DeviceError, match=f"for {device}, and this ONNX Runtime has no .*--device cpu"):
        Analyzer(bundle.path)
