"""SigLIP's image tower: a vision transformer with attention pooling."""

from typing import Any

from torch.nn.functional import linear, pad

from cxrd_export.graphs import quantisation
from cxrd_export.graphs.layers import LayerBuilder, LinearWeights, PixelValues, TowerOutputs


def add_image_tower(layers: LayerBuilder, pixels: PixelValues, vision_model: Any) -> TowerOutputs:
    config, embeddings = vision_model.config, vision_model.embeddings
    head_count = config.num_attention_heads
    head_size = config.hidden_size // head_count
    x = layers.add_patch_embedding(pixels, embeddings.patch_embedding)
    x = layers.add_node("Add", x, layers.to_array(embeddings.position_embedding.weight))
    for block in vision_model.encoder.layers:
        x = layers.add_node("Add", x, _add_self_attention(layers, x, block, head_count, head_size))
        x = layers.add_node("Add", x, _add_feed_forward(layers, x, block, config.hidden_act))
    x = layers.add_norm(x, vision_model.post_layernorm)
    return TowerOutputs(_add_attention_pooling(layers, x, vision_model.head, head_count, head_size), x)


def _add_self_attention(layers: LayerBuilder, x: str, block: Any, head_count: int, head_size: int) -> str:
    attention = block.self_attn
    projections = [
        LinearWeights.from_module(attention.q_proj),
        LinearWeights.from_module(attention.k_proj),
        layers.fold_rotation(LinearWeights.from_module(attention.v_proj), head_size),
    ]
    query, key, value = layers.add_norm_and_linears(x, block.layer_norm1, projections)
    attended = layers.add_attention(query, key, value, head_count, head_size**-0.5)
    return layers.add_linear(attended, LinearWeights.from_module(attention.out_proj), rotated_head_size=head_size)


def _add_feed_forward(layers: LayerBuilder, x: str, block: Any, activation: str) -> str:
    # MedSigLIP's 4,304 hidden channels are not a multiple of the int8 block size, so zero channels are appended.
    fc1, fc2 = block.mlp.fc1, block.mlp.fc2
    padding = -fc1.out_features % quantisation.BLOCK_SIZE
    expansion = LinearWeights(pad(fc1.weight, (0, 0, 0, padding)), pad(fc1.bias, (0, padding)))
    contraction = LinearWeights(pad(fc2.weight, (0, padding)), fc2.bias)
    (hidden,) = layers.add_norm_and_linears(x, block.layer_norm2, [expansion])
    return layers.add_linear(layers.add_activation(hidden, activation), contraction)


def _add_attention_pooling(layers: LayerBuilder, x: str, pooler: Any, head_count: int, head_size: int) -> str:
    """Add the pooling head.

    Its only query is a constant, so that is folded into the key weights, and values are projected after pooling.
    """
    add_node, width = layers.add_node, pooler.probe.shape[-1]
    query_weight, key_weight, value_weight = pooler.attention.in_proj_weight.chunk(3)
    query_bias, _, value_bias = pooler.attention.in_proj_bias.chunk(3)
    query = head_size**-0.5 * linear(pooler.probe, query_weight, query_bias).view(head_count, 1, -1)
    score_weight = (query @ key_weight.view(head_count, -1, width))[:, 0]
    scores = layers.add_float_linear(x, LinearWeights(score_weight))
    pooled = add_node("MatMul", add_node("Softmax", add_node("Transpose", scores, perm=[0, 2, 1])), x)

    value_weight_by_head = layers.to_array(value_weight.view(head_count, -1, width).mT)
    if layers.graph.device == "cpu":
        values = add_node("MatMul", add_node("Unsqueeze", pooled, [2]), value_weight_by_head)
    else:
        # A broadcasting MatMul on CUDA reads pointers from host memory that is freed before a CUDA graph is replayed.
        values = add_node("MatMul", add_node("Transpose", pooled, perm=[1, 0, 2]), value_weight_by_head)
        values = add_node("Transpose", values, perm=[1, 0, 2])
    values = add_node("Add", add_node("Reshape", values, [0, 1, -1]), layers.to_array(value_bias))
    x = layers.add_float_linear(values, LinearWeights.from_module(pooler.attention.out_proj))

    mlp = pooler.mlp
    hidden = layers.add_float_linear(layers.add_norm(x, pooler.layernorm), LinearWeights.from_module(mlp.fc1))
    hidden = layers.add_activation(hidden, mlp.config.hidden_act)
    return add_node("Add", x, layers.add_float_linear(hidden, LinearWeights.from_module(mlp.fc2)))
