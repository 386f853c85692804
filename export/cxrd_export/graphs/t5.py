"""T5's two graphs.

The encoder outputs the cross-attention keys and values of every decoder layer. The decoder takes several tokens per
step, and stores its self-attention keys and values in a cache of fixed size.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from cxrd_export.graphs.builder import write_graph
from cxrd_export.graphs.layers import LayerBuilder, LinearWeights
from cxrd_models.bundle.manifest import Precision
from cxrd_models.drafting.generator import (
    ATTENTION_MASK_VALUE,
    CHUNK_TOKENS,
    DECODER_FILE,
    ENCODER_FILE,
    get_graph_device,
)
from cxrd_models.runtime import IN_PLACE_SUFFIX
from cxrd_models.types import Device

# The feed-forward output exceeds 65504, the largest fp16 value. So does the residual sum that it is added to.
FP32_MODULE_NAME = "wo"


def write_t5_graphs(model: Any, directory: Path, precision: Precision, device: Device) -> None:
    with write_graph(directory / ENCODER_FILE, get_graph_device(device)) as graph:
        _EncoderBuilder(LayerBuilder(graph, precision), model, model.encoder, "prompt").build_graph()
    with write_graph(directory / DECODER_FILE, get_graph_device(device)) as graph:
        _DecoderBuilder(LayerBuilder(graph, precision), model, model.decoder, "step").build_graph()


class _StackBuilder:
    """The layers that the encoder and decoder stacks share.

    Both graphs have the inputs `tokens`, `places` (each token's position), `chunks` (the first position of each chunk
    of keys) and `padding` (an additive attention mask for the prompt).
    """

    def __init__(self, layers: LayerBuilder, model: Any, stack: Any, length_dimension: str) -> None:
        self.layers = layers
        self.graph = layers.graph
        self.add_node = layers.add_node
        self.model = model
        self.stack = stack
        self.head_count: int = model.config.num_heads
        self.prompt_key_shape = [1, self.head_count, "prompt", model.config.d_kv]
        self.tokens = self.graph.add_input("tokens", np.int64, [1, length_dimension])
        self.positions = self.graph.add_input("places", np.int64, [length_dimension, 1])
        self.chunk_starts = self.graph.add_input("chunks", np.int64, ["chunks"])

    def add_projections(self, x: str, norm: Any, *modules: Any) -> list[str]:
        """Apply `norm` to `x`, then each of the linear `modules` to the result."""
        return self.layers.add_norm_and_linears(x, norm, [LinearWeights.from_module(module) for module in modules])

    def add_token_embeddings(self) -> str:
        table = self.stack.embed_tokens.weight.numpy()
        if self.layers.precision != "fp32" and abs(table).max() < np.finfo(np.float16).max:
            table = table.astype(np.float16)
        return self.graph.add_cast(self.add_node("Gather", table, self.tokens), np.float32)

    def add_position_bias(self) -> str:
        """Add the relative position bias, and in the decoder the causal mask.

        The bias depends only on a key's distance and is constant beyond a maximum, so it is gathered by whole chunks.
        """
        attention = self.stack.block[0].layer[0].SelfAttention
        max_distance = attention.relative_attention_max_distance + CHUNK_TOKENS
        distances = torch.arange(-max_distance, max_distance + CHUNK_TOKENS)
        buckets = attention._relative_position_bucket(
            distances,
            bidirectional=not attention.is_decoder,
            num_buckets=attention.relative_attention_num_buckets,
            max_distance=attention.relative_attention_max_distance,
        )
        bias_by_distance = attention.relative_attention_bias.weight[buckets].T
        if attention.is_decoder:
            bias_by_distance = bias_by_distance.masked_fill(distances > 0, ATTENTION_MASK_VALUE)
        bias_by_chunk_distance = self.layers.to_array(bias_by_distance.unfold(1, CHUNK_TOKENS, 1)[None])

        chunk_distances = self.add_node("Sub", self.chunk_starts, self.positions)
        chunk_distances = self.add_node("Clip", chunk_distances, np.array(-max_distance), np.array(max_distance))
        indices = self.add_node("Add", chunk_distances, np.array(max_distance))
        bias = self.add_node("Gather", bias_by_chunk_distance, indices, axis=2)
        return self.add_node("Reshape", bias, [0, 0, 0, -1])

    def add_attention_residual(self, x: str, attended: str, attention: Any) -> str:
        output = self.layers.add_linear(attended, LinearWeights.from_module(attention.o))
        return self.add_node("Add", x, self.layers.cast_to_fp32(output))

    def add_feed_forward_residual(self, x: str, layer: Any) -> str:
        dense, config, layers = layer.DenseReluDense, self.model.config, self.layers
        input_modules = [dense.wi_0, dense.wi_1] if config.is_gated_act else [dense.wi]
        hidden, *gates = self.add_projections(x, layer.layer_norm, *input_modules)
        hidden = layers.cast_to_fp32(layers.add_activation(hidden, config.dense_act_fn))
        for gate in gates:
            hidden = self.add_node("Mul", hidden, layers.cast_to_fp32(gate))
        if layers.precision == "fp16":
            output = self.add_node("MatMul", hidden, dense.wo.weight.numpy().T)  # in fp32: see FP32_MODULE_NAME
        else:
            output = layers.add_linear(hidden, LinearWeights.from_module(dense.wo))
        return self.add_node("Add", x, output)


class _EncoderBuilder(_StackBuilder):
    def build_graph(self) -> None:
        layers = self.layers
        x = self.add_token_embeddings()
        padding = self.graph.add_input("padding", np.float32, [1, 1, 1, "prompt"])
        bias = self.add_node("Add", self.add_position_bias(), layers.cast_from_fp32(padding))
        for block in self.stack.block:
            self_attention, feed_forward = block.layer
            attention = self_attention.SelfAttention
            query, key, value = self.add_projections(
                x, self_attention.layer_norm, attention.q, attention.k, attention.v
            )
            attended = layers.add_attention(query, key, value, self.head_count, 1.0, bias)
            x = self.add_attention_residual(x, attended, attention)
            x = self.add_feed_forward_residual(x, feed_forward)

        module_by_output_name = {}
        for index, block in enumerate(self.model.decoder.block):
            attention = block.layer[1].EncDecAttention
            module_by_output_name[f"prompt_keys{index}"] = attention.k
            module_by_output_name[f"prompt_values{index}"] = attention.v
        outputs = self.add_projections(x, self.stack.final_layer_norm, *module_by_output_name.values())
        for name, output in zip(module_by_output_name, outputs, strict=True):
            output_by_head = layers.split_heads(output, self.head_count)
            self.graph.add_output(name, output_by_head, layers.dtype, self.prompt_key_shape)


class _DecoderBuilder(_StackBuilder):
    def build_graph(self) -> None:
        layers, graph, add_node, config = self.layers, self.graph, self.add_node, self.model.config
        x = self.add_token_embeddings()
        bias = self.add_position_bias()
        padding = layers.cast_from_fp32(graph.add_input("padding", np.float32, [1, 1, "step", "prompt"]))
        for index, block in enumerate(self.stack.block):
            self_attention, cross_attention, feed_forward = block.layer
            x = self._add_self_attention(x, self_attention, index, bias)
            x = self._add_cross_attention(x, cross_attention, index, padding)
            x = self.add_feed_forward_residual(x, feed_forward)

        (logits,) = self.add_projections(x, self.stack.final_layer_norm, self.model.lm_head)
        logits = layers.cast_to_fp32(add_node("Squeeze", logits, [0]))
        if config.tie_word_embeddings:
            logits = add_node("Mul", logits, np.array(config.d_model**-0.5, np.float32))
        graph.add_output("logits", logits, np.float32, ["step", config.vocab_size])
        graph.add_output("best", add_node("ArgMax", logits, axis=1, keepdims=0), np.int64, ["step"])
        # The sum is finite only if all logits are, so it detects an overflow without a copy of the logits.
        graph.add_output("total", add_node("ReduceSum", logits, [1], keepdims=0), np.float32, ["step"])

    def _add_self_attention(self, x: str, layer: Any, index: int, bias: str) -> str:
        attention = layer.SelfAttention
        query, key, value = self.add_projections(x, layer.layer_norm, attention.q, attention.k, attention.v)
        key = self._add_cache_update(f"keys{index}", key)
        value = self._add_cache_update(f"values{index}", value)
        attended = self.layers.add_attention(query, key, value, self.head_count, 1.0, bias)
        return self.add_attention_residual(x, attended, attention)

    def _add_cross_attention(self, x: str, layer: Any, index: int, padding: str) -> str:
        attention = layer.EncDecAttention
        key = self.graph.add_input(f"prompt_keys{index}", self.layers.dtype, self.prompt_key_shape)
        value = self.graph.add_input(f"prompt_values{index}", self.layers.dtype, self.prompt_key_shape)
        (query,) = self.add_projections(x, layer.layer_norm, attention.q)
        attended = self.layers.add_fused_attention(query, key, value, self.head_count, 1.0, padding)
        return self.add_attention_residual(x, attended, attention)

    def _add_cache_update(self, name: str, new_rows: str) -> str:
        """Write `new_rows` in place into the cache input `name` at the tokens' positions, and return the cache."""
        shape = ["cache", self.head_count * self.model.config.d_kv]
        cache = self.graph.add_input(name, self.layers.dtype, shape)
        cache = self.add_node("ScatterND", cache, self.positions, self.add_node("Squeeze", new_rows, [0]))
        self.graph.add_output(name + IN_PLACE_SUFFIX, cache, self.layers.dtype, shape)
        return self.add_node("Unsqueeze", cache, [0])
