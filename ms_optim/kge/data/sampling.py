"""Batches of positive triples, in chunks that share their negatives."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ms_optim.kge.data.triples import HEAD, RELATION, TAIL

_GeneratorState = Mapping[str, object]


@dataclass(frozen=True)
class Dropout:
    rate: float
    width: int


@dataclass(frozen=True)
class BatchShape:
    size: int
    chunk: int
    negatives: int | None  # None for all entities.
    dropout: Dropout | None = None

    def fitted_to(self, triple_count: int) -> BatchShape:
        """Whole chunks: rounded up, unless that takes more triples than there are."""
        chunk = min(self.chunk, self.size, triple_count)
        chunks = min(-(-self.size // chunk), triple_count // chunk)
        return replace(self, size=chunks * chunk, chunk=chunk)


@dataclass(frozen=True)
class Batch:
    """A triple's anchor is the entity that stays, and its answer the one that is replaced."""

    corrupts_heads: bool
    entities: np.ndarray  # Distinct and sorted.
    anchors: np.ndarray  # Positions in `entities`.
    answers: np.ndarray
    relations: np.ndarray
    negatives: np.ndarray  # (chunks, negatives per chunk)
    kept: np.ndarray | None = None  # Dropout's factor for each element of each query.
    importance: np.ndarray | None = None

    def part(self, start: int, stop: int) -> Batch:
        """Return these chunks as a batch of their own."""
        length = len(self.relations) // len(self.negatives)
        rows = slice(start * length, stop * length)
        used, positions = np.unique([self.anchors[rows], self.answers[rows]], return_inverse=True)
        anchors, answers = positions.astype(np.int32).reshape(2, -1)
        kept, importance = (None if x is None else x[rows] for x in (self.kept, self.importance))
        ids = (
            self.entities[used],
            anchors,
            answers,
            self.relations[rows],
            self.negatives[start:stop],
        )
        return Batch(self.corrupts_heads, *ids, kept, importance)

    def places(self, by_degree: bool) -> np.ndarray:
        """Each negative's position in `entities`, or -1: it shows which ones are an answer."""
        found = np.searchsorted(self.entities[:-1], self.negatives).astype(np.int32)
        found[self.entities[found] != self.negatives] = -1
        return np.hstack([self.answers.reshape(len(found), -1), found]) if by_degree else found


@dataclass
class SamplerState:
    """How far `batches` has come, in values that JSON holds. The lists are by side."""

    step: int = 0
    generator: _GeneratorState | None = None
    before_shuffle: list[_GeneratorState | None] = field(default_factory=lambda: [None, None])
    taken: list[int] = field(default_factory=lambda: [0, 0])


def anchor_and_answer(corrupts_heads: bool) -> tuple[int, int]:
    """Their columns in a triple."""
    return (TAIL, HEAD) if corrupts_heads else (HEAD, TAIL)


def batches(
    triples: np.ndarray,
    entity_count: int,
    shape: BatchShape,
    generator: np.random.Generator,
    importance: np.ndarray | None = None,
    place: SamplerState | None = None,
) -> Iterator[Batch]:
    """Yield batches for ever, corrupting tails and heads in turn, and keep `place` up to date."""
    place = place or SamplerState()
    # In the order of a sorted CSR matrix, so that a chunk's triples are read front to back.
    order = np.lexsort((triples[:, RELATION], triples[:, TAIL], triples[:, HEAD]))
    edges, weights = triples[order], None if importance is None else importance[order]
    shape = shape.fitted_to(len(edges))
    epochs = [
        _shuffled(len(edges), shape, _restored(generator, state)) if state else order[:0]
        for state in place.before_shuffle
    ]
    del order
    if place.generator:
        _restored(generator, place.generator)
    while True:
        side = place.step % 2
        if place.taken[side] >= len(epochs[side]):
            place.before_shuffle[side], place.taken[side] = generator.bit_generator.state, 0
            epochs[side] = _shuffled(len(edges), shape, generator)
        chosen = epochs[side][place.taken[side] :][: shape.size]
        chosen_weights = None if weights is None else weights[chosen]
        batch = _batch(edges[chosen], chosen_weights, bool(side), entity_count, shape, generator)
        place.taken[side] += shape.size
        place.step, place.generator = place.step + 1, generator.bit_generator.state
        yield batch


def _restored(generator: np.random.Generator, state: _GeneratorState) -> np.random.Generator:
    generator.bit_generator.state = dict(state)
    return generator


def _shuffled(count: int, shape: BatchShape, generator: np.random.Generator) -> np.ndarray:
    used = count if count % shape.chunk == 0 else count - count % shape.size
    epoch = generator.permutation(count)[:used]
    epoch.reshape(-1, shape.chunk).sort(axis=1)
    return epoch


def _batch(
    positives: np.ndarray,
    importance: np.ndarray | None,
    corrupts_heads: bool,
    entity_count: int,
    shape: BatchShape,
    generator: np.random.Generator,
) -> Batch:
    ends = positives.T[list(anchor_and_answer(corrupts_heads))]
    entities, positions = np.unique(ends, return_inverse=True)
    anchors, answers = positions.astype(np.int32).reshape(2, -1)
    if shape.negatives is None:
        negatives = np.arange(entity_count)[None]
    else:
        chunks = len(positives) // shape.chunk
        negatives = generator.integers(entity_count, size=(chunks, shape.negatives))
    kept = None
    if shape.dropout:
        draws = generator.random((len(positives), shape.dropout.width), np.float32)
        kept = (draws >= shape.dropout.rate) * np.float32(1 / (1 - shape.dropout.rate))
    relations = np.ascontiguousarray(positives[:, RELATION])
    return Batch(corrupts_heads, entities, anchors, answers, relations, negatives, kept, importance)
