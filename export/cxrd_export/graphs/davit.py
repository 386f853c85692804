"""MedImageInsight's image tower, a DaViT.

Its square feature maps, of `side` by `side` positions, keep the shape [batch, positions, channels] throughout.
"""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cxrd_export.graphs.builder import Array
from cxrd_export.graphs.layers import LayerBuilder, LinearWeights, PixelValues, TowerOutputs
from cxrd_models.errors import ExportError


def add_image_tower(layers: LayerBuilder, pixels: PixelValues, model: Any, image_size: int) -> TowerOutputs:
    embeddings, stages = model.image_encoder.convs, model.image_encoder.blocks
    stem = embeddings[0]
    if any(embedding.pre_norm == (embedding is stem) for embedding in embeddings):
        raise ExportError(
            "PATCH_PRENORM must be false for the first stage and true for the others. Use the published config.yaml."
        )
    x = layers.add_norm(layers.add_patch_embedding(pixels, stem.conv), stem.norm)
    side = image_size
    for embedding, stage in zip(embeddings, stages, strict=True):
        indices = _make_position_indices(side, embedding.padding, embedding.padding)
        patch_indices = _extract_windows(indices, embedding.patch_size, embedding.stride)
        side = len(patch_indices)
        if embedding is not stem:
            x = _add_patch_merging(layers, x, embedding, patch_indices)
        for block_pair in stage:
            for block, add_attention in (
                (block_pair.spatial_block, _add_window_attention),
                (block_pair.channel_block, _add_channel_attention),
            ):
                x = _add_depthwise_residual(layers, x, block.conv1, block.norm1, side)
                x = layers.add_node("Add", x, add_attention(layers, x, block, side))
                x = _add_depthwise_residual(layers, x, block.conv2, block.norm2, side)
                x = layers.add_node("Add", x, _add_feed_forward(layers, x, block))
    pooled = layers.add_norm(layers.add_node("ReduceMean", x, [1]), model.image_norm)
    features = layers.add_float_linear(pooled, LinearWeights(model.image_projection.T))
    return TowerOutputs(features, layers.add_norm(x, model.image_norm))


def _add_patch_merging(layers: LayerBuilder, x: str, embedding: Any, patch_indices: Array) -> str:
    """Add the convolution between two stages, as a linear layer on gathered patches.

    It is not quantised, because no residual connection bypasses it.
    """
    x = _append_padding_position(layers, layers.add_norm(x, embedding.norm))
    x = layers.add_node("Gather", x, patch_indices.ravel(), axis=1)
    x = layers.add_node("Reshape", x, [0, len(patch_indices) ** 2, -1])
    conv = embedding.conv
    return layers.add_float_linear(x, LinearWeights(conv.weight.permute(0, 2, 3, 1).flatten(1), conv.bias))


def _add_depthwise_residual(layers: LayerBuilder, x: str, conv: Any, next_norm: Any, side: int) -> str:
    """Return `x` plus its 3x3 depthwise convolution."""
    feature_maps = layers.add_node("Transpose", layers.add_node("Reshape", x, [0, side, side, -1]), perm=[0, 3, 1, 2])
    conv_bias = None if layers.uses_fused_operators else conv.bias
    convolved = layers.add_convolution(feature_maps, conv.weight, conv_bias, group=conv.groups, pads=[1, 1, 1, 1])
    if layers.uses_fused_operators:
        return layers.add_fused_residual(x, convolved, conv.bias, next_norm)
    return layers.add_node("Add", x, convolved)


def _add_feed_forward(layers: LayerBuilder, x: str, block: Any) -> str:
    expansion = block.ffn.fc1
    if layers.uses_fused_operators:
        product = layers.add_float_linear(layers.add_norm(x, block.norm2), LinearWeights(expansion.weight))
        hidden = layers.add_node("BiasGelu", product, layers.to_array(expansion.bias))
    else:
        (hidden,) = layers.add_norm_and_linears(x, block.norm2, [LinearWeights.from_module(expansion)])
        hidden = layers.add_activation(hidden, "gelu")
    return layers.add_linear(hidden, LinearWeights.from_module(block.ffn.fc2))


def _add_window_attention(layers: LayerBuilder, x: str, block: Any, side: int) -> str:
    add_node, attention = layers.add_node, block.window_attn
    window_size, head_size = attention.window_size, attention.dim // attention.num_heads
    padding = -side % window_size
    window_order = _extract_windows(_make_position_indices(side, 0, padding), window_size, window_size).ravel()

    query_projection, key_projection, value_projection = _split_qkv(attention.qkv)
    projections = [query_projection, key_projection, layers.fold_rotation(value_projection, head_size)]
    x, projections = layers.add_smoothed_norm(x, block.norm1, projections)
    if padding:
        # All padding positions are equal, so one is projected and the Gather repeats it.
        x = _append_padding_position(layers, x)
    query, key, value = (
        add_node("Reshape", add_node("Gather", projected, window_order, axis=1), [-1, window_size**2, attention.dim])
        for projected in layers.add_linears(x, projections)
    )
    x = layers.add_attention(query, key, value, attention.num_heads, attention.scale)

    x = add_node("Reshape", x, [-1, len(window_order), attention.dim])
    raster_order = window_order.argsort()[: side * side]  # padding positions sort last, and are dropped
    x = add_node("Gather", x, raster_order, axis=1)
    return layers.add_linear(x, LinearWeights.from_module(attention.proj), rotated_head_size=head_size)


def _add_channel_attention(layers: LayerBuilder, x: str, block: Any, side: int) -> str:
    add_node, attention = layers.add_node, block.channel_attn
    x, projections = layers.add_smoothed_norm(x, block.norm1, _split_qkv(attention.qkv))
    query_projection, key_projection, value_projection = projections
    # A score sums over all positions, so int8 errors would accumulate in it and fp16 could overflow.
    query = layers.add_float_linear(x, query_projection)
    key = layers.add_float_linear(x, key_projection)
    value = layers.add_linear(x, value_projection)
    query, key, value = (layers.split_heads(projected, attention.groups) for projected in (query, key, value))
    key = add_node("Transpose", layers.cast_to_fp32(key), perm=[0, 1, 3, 2])
    scores = layers.add_attention_scores(key, layers.cast_to_fp32(query), np.array(1 / side, np.float32))
    probabilities = layers.cast_from_fp32(add_node("Softmax", scores, axis=2))
    attended = layers.merge_heads(add_node("MatMul", value, probabilities))
    return layers.add_linear(attended, LinearWeights.from_module(attention.proj))


def _split_qkv(qkv: Any) -> list[LinearWeights]:
    return [LinearWeights(weight, bias) for weight, bias in zip(qkv.weight.chunk(3), qkv.bias.chunk(3), strict=True)]


def _make_position_indices(side: int, padding_before: int, padding_after: int) -> Array:
    """Return a map's position indices as a grid, padded with the index that `_append_padding_position` adds."""
    indices = np.arange(side * side).reshape(side, side)
    return np.pad(indices, (padding_before, padding_after), constant_values=side * side)


def _extract_windows(grid: Array, size: int, stride: int) -> Array:
    return sliding_window_view(grid, (size, size))[::stride, ::stride]


def _append_padding_position(layers: LayerBuilder, x: str) -> str:
    """Append one position of zeros."""
    return layers.add_node("Pad", x, [0, 0, 0, 0, 1, 0])
