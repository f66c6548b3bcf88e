"""The small character-level transformer that the examples share, and its text."""

from __future__ import annotations

import zlib
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn, ops

WIDTH, HEADS, LAYERS, CONTEXT = 64, 4, 2, 32


class Text:
    """A file's bytes as tokens. The last tenth is kept for validation."""

    def __init__(self, path: Path) -> None:
        data = path.read_bytes()
        if len(data) < 20 * CONTEXT:
            raise ValueError(f"{path} must hold at least {20 * CONTEXT} bytes, got {len(data)}")
        alphabet, tokens = np.unique(np.frombuffer(data, np.uint8), return_inverse=True)
        self.vocabulary, self.checksum = len(alphabet), zlib.crc32(data)
        self.training, self.validation = np.split(tokens.astype(np.int32), [len(data) * 9 // 10])


def windows(tokens: np.ndarray, random: np.random.Generator, count: int, length: int) -> np.ndarray:
    starts = random.integers(0, len(tokens) - length + 1, count)
    return tokens[starts[:, None] + np.arange(length)]


def _attention_bias(causal: bool) -> ms.Tensor:
    """Position as a penalty on distance (Press et al., 2022), which so short a run needs not learn.

    A head looks back only or, in a model that is not causal, every second head looks ahead only.
    """
    back = np.arange(CONTEXT)[:, None] - np.arange(CONTEXT)
    distances = np.stack([back if causal or head % 2 else -back for head in range(HEADS)])
    slopes = 0.5 ** (np.arange(HEADS) if causal else np.arange(HEADS) // 2 * 2)
    bias = np.where(distances < 0, -1e4, -distances * slopes[:, None, None])
    return ms.Tensor(bias, ms.float32)


def _matrix(random: np.random.Generator, rows: int, columns: int, dtype: ms.dtype) -> ms.Parameter:
    return ms.Parameter(ms.Tensor(random.normal(0, 0.5 / columns**0.5, (rows, columns)), dtype))


def _usable(weight: ms.Parameter) -> ms.Tensor:
    """Few of MindSpore's ops for the CPU take bfloat16."""
    return weight.float() if weight.dtype == ms.bfloat16 else weight


class Linear(nn.Cell):
    def __init__(
        self, random: np.random.Generator, inputs: int, outputs: int, dtype: ms.dtype
    ) -> None:
        super().__init__()
        self.weight = _matrix(random, outputs, inputs, dtype)
        self.product = ops.MatMul(transpose_b=True)

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        return self.product(x, _usable(self.weight))


class LayerNorm(nn.Cell):
    """Computes in float32, whatever the weights are stored in."""

    def __init__(self, dtype: ms.dtype) -> None:
        super().__init__()
        self.gamma = ms.Parameter(ms.Tensor(np.ones(WIDTH), dtype))
        self.beta = ms.Parameter(ms.Tensor(np.zeros(WIDTH), dtype))
        self.normalize = ops.LayerNorm(1, 1, 1e-5)

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        return self.normalize(x.float(), self.gamma.float(), self.beta.float())[0].astype(x.dtype)


class Block(nn.Cell):
    def __init__(self, random: np.random.Generator, causal: bool, dtype: ms.dtype) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = LayerNorm(dtype), LayerNorm(dtype)
        self.query, self.key, self.value, self.mix = (
            Linear(random, WIDTH, WIDTH, dtype) for _ in range(4)
        )
        self.up = Linear(random, WIDTH, 4 * WIDTH, dtype)
        self.down = Linear(random, 4 * WIDTH, WIDTH, dtype)
        self.bias = _attention_bias(causal)
        self.match, self.weigh = ops.BatchMatMul(transpose_b=True), ops.BatchMatMul()

    def by_head(self, x: ms.Tensor) -> ms.Tensor:
        return x.reshape(-1, CONTEXT, HEADS, WIDTH // HEADS).transpose(0, 2, 1, 3)

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        normal = self.attention_norm(x)
        queries = self.by_head(self.query(normal) * (WIDTH // HEADS) ** -0.5)
        scores = self.match(queries, self.by_head(self.key(normal))).float() + self.bias
        heads = self.weigh(ops.softmax(scores).astype(x.dtype), self.by_head(self.value(normal)))
        x = x + self.mix(heads.transpose(0, 2, 1, 3).reshape(-1, WIDTH))
        return x + self.down(ops.relu(self.up(self.mlp_norm(x))))


class Transformer(nn.Cell):
    """`model(tokens, targets, weights)` is the weighted sum of the targets' cross-entropies."""

    def __init__(
        self, vocabulary: int, causal: bool, seed: int, dtype: ms.dtype = ms.float32
    ) -> None:
        super().__init__()
        random = np.random.default_rng(seed)
        self.embedding = _matrix(random, vocabulary, WIDTH, dtype)
        self.blocks = nn.SequentialCell([Block(random, causal, dtype) for _ in range(LAYERS)])
        self.final_norm = LayerNorm(dtype)
        self.head = Linear(random, WIDTH, vocabulary, dtype)
        self.cross_entropy = ops.SoftmaxCrossEntropyWithLogits()

    def construct(self, tokens: ms.Tensor, targets: ms.Tensor, weights: ms.Tensor) -> ms.Tensor:
        x = self.blocks(ops.gather(_usable(self.embedding), tokens.reshape(-1), 0))
        logits = self.head(self.final_norm(x)).float()
        wanted = ops.one_hot(targets.reshape(-1), logits.shape[1]).float()
        return (self.cross_entropy(logits, wanted)[0] * weights.reshape(-1)).sum()


Batch = tuple[ms.Tensor, ms.Tensor, ms.Tensor]


def batch(tokens: np.ndarray, targets: np.ndarray, counted: np.ndarray) -> Batch:
    """The model's inputs, for the mean loss over the `counted` positions."""
    weights = counted / max(counted.sum(), 1)
    return ms.Tensor(tokens, ms.int32), ms.Tensor(targets, ms.int32), ms.Tensor(weights, ms.float32)


def mean_loss(model: Transformer, batches: list[Batch]) -> float:
    return float(np.mean([model(*each).asnumpy() for each in batches]))
