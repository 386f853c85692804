"""T5's graphs against transformers, on the CPU provider, with seeded random weights."""

import numpy as np
import pytest
from tokenizers import Tokenizer
from transformers import T5Config, T5ForConditionalGeneration

from cxrd_export.graphs.quantisation import write_saturation_probe
from cxrd_export.graphs.t5 import write_t5_graphs
from cxrd_models.drafting.generator import Generator
from cxrd_models.errors import ExportError
from tests.support.graphs import add_noise_to_biases_and_gains, compute_max_total_variation, predict_with_pytorch
from tests.support.weights import save_t5

pytestmark = pytest.mark.slow

# Unlike Flan-T5, the original T5 has no gated activation and scales its logits.
ORIGINAL_T5_OPTIONS = {"dense_act_fn": "relu", "is_gated_act": False, "tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("precision", "device", "limit"), [("fp32", "cpu", 1e-4), ("fp32", "cuda", 1e-4), ("int8", "cpu", 0.1)]
)
@pytest.mark.parametrize("options", [{}, ORIGINAL_T5_OPTIONS], ids=["flan", "original"])
def test_t5_graphs_match_pytorch_also_beyond_max_bias_distance(tmp_path, options, precision, device, limit):
    config = T5Config.from_pretrained(save_t5(tmp_path), num_decoder_layers=2, **options)
    model = add_noise_to_biases_and_gains(T5ForConditionalGeneration(config))
    for stack in (model.encoder, model.decoder):
        stack.block[0].layer[0].SelfAttention.relative_attention_bias.weight *= 10
    if precision == "int8":
        write_saturation_probe(tmp_path)
    write_t5_graphs(model, tmp_path, precision, device)

    generator = Generator(tmp_path, "cpu", start_token=0, end_token=1)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    rng = np.random.default_rng(0)
    for prompt_length in (1, 14, 15, 333):
        prompt = "".join(rng.choice(list("abcdefgh"), prompt_length))
        target_tokens = rng.integers(3, 50, prompt_length // 2 + 1).tolist()
        expected = predict_with_pytorch(model, tokenizer.encode(prompt).ids, target_tokens)
        assert compute_max_total_variation(generator.compute_probabilities(prompt, target_tokens), expected) < limit


def test_t5_export_names_unsupported_activation(tmp_path):
    config = T5Config.from_pretrained(save_t5(tmp_path), dense_act_fn="silu")
    model = T5ForConditionalGeneration(config).requires_grad_(False)

    with pytest.raises(ExportError, match="activation function silu is not supported"):
        write_t5_graphs(model, tmp_path, "fp32", "cpu")
