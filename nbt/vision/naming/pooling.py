"""Region embeddings in SigLIP's image-text space, from the grid alone.

Shapes: N regions, G grid cells, C channels, A attention heads of C / A channels each.
"""

from pathlib import Path

import numpy as np

from nbt.io.hub import read_tensors
from nbt.runtime.blas import limit_blas_threads
from nbt.structures import ImageEmbedding, compute_pooling_weights
from nbt.vision.naming.classifier import compute_softmax

_TENSOR_PREFIX = "vision_model.head."
_HEAD_COUNT = 12
_LAYER_NORM_EPSILON = 1e-6


class MaskedAttentionPooling:
    """SigLIP's attention pooling head, with its attention restricted to a box.

    For a box that covers the image, the result is the global embedding. The head has a single, constant query, so the
    key projection folds into it, and the value projection is applied after pooling.

    Args:
        directory: The SigLIP checkpoint.
    """

    def __init__(self, directory: Path) -> None:
        self._weights = read_tensors(directory, _TENSOR_PREFIX)
        query_weight, key_weight, value_weight = np.split(self._weights["attention.in_proj_weight"], 3)
        query_bias, _, self._value_bias = np.split(self._weights["attention.in_proj_bias"], 3)
        channel_count = len(query_bias)
        query = (query_weight @ self._weights["probe"].ravel() + query_bias).reshape(_HEAD_COUNT, 1, -1)
        query = query / query.shape[-1] ** 0.5
        self._folded_query = (query @ key_weight.reshape(_HEAD_COUNT, -1, channel_count))[:, 0]  # [A, C]
        self._value_weight = value_weight.reshape(_HEAD_COUNT, -1, channel_count)  # [A, C / A, C]

    @limit_blas_threads()
    def pool_regions(self, embedding: ImageEmbedding, xyxy: np.ndarray) -> np.ndarray:
        """Return the embeddings [N, C] of the boxes `xyxy` [N, 4]."""
        grid_size, _, channel_count = embedding.grid.shape
        tokens = (embedding.grid * embedding.scale[..., None].astype(np.float32)).reshape(-1, channel_count)  # [G, C]
        log_coverage = np.log(compute_pooling_weights(xyxy, grid_size) + np.float32(1e-12))  # [N, G]
        attention = compute_softmax((self._folded_query @ tokens.T)[:, None] + log_coverage)  # [A, N, G]
        values = attention @ tokens @ self._value_weight.mT  # [A, N, C / A]
        values = values.transpose(1, 0, 2).reshape(len(xyxy), channel_count) + self._value_bias
        pooled = self._apply_linear("attention.out_proj", values)
        hidden = self._apply_linear("mlp.fc1", self._apply_layer_norm(pooled))
        return np.asarray(pooled + self._apply_linear("mlp.fc2", _apply_gelu(hidden)))

    def _apply_linear(self, layer: str, inputs: np.ndarray) -> np.ndarray:
        return np.asarray(inputs @ self._weights[f"{layer}.weight"].T + self._weights[f"{layer}.bias"])

    def _apply_layer_norm(self, inputs: np.ndarray) -> np.ndarray:
        deviations = inputs - inputs.mean(1, keepdims=True)
        normalized = deviations / np.sqrt(inputs.var(1, keepdims=True) + _LAYER_NORM_EPSILON)
        return np.asarray(normalized * self._weights["layernorm.weight"] + self._weights["layernorm.bias"])


def _apply_gelu(inputs: np.ndarray) -> np.ndarray:
    """The tanh approximation of GELU, which SigLIP uses."""
    return np.asarray(0.5 * inputs * (1 + np.tanh(0.7978845608 * inputs * (1 + 0.044715 * inputs * inputs))))
