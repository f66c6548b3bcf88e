"""Carries row gradients from the backward pass to the optimizer.

A gradient has its Parameter's shape, and MindSpore drops or reorders a backward pass's writes to
other Parameters. So a lookup's backward leaves its rows here, and gives a small Parameter, the
*handle*, a gradient that is the ticket for them. Autodiff adds the tickets of several lookups,
which orders the optimizer after all of them, and scaling that gradient scales the rows.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ms_optim.engine.ranks.job import ranks_met
from ms_optim.sparse.batches import gradient_array, id_array
from ms_optim.sparse.tickets import MOVED, SLOTS, factors_in, slots_of, ticket_for

# Steps that unclaimed rows are kept for. A graph of several steps may post a later one's early.
PATIENCE = 32
DENSE_OPTIMIZER = (
    "an optimizer from outside ms_optim was given a sparse embedding, and cannot train it; "
    "use one of ms_optim's, and build the network again"
)
TOO_MANY = (
    f"one gradient holds at most {SLOTS} lookups into a table, on all ranks together; "
    "look up many ids at once"
)
GONE = (
    "the rows of this gradient are gone; a sparse embedding's gradient can be used "
    f"once, and within {PATIENCE} steps"
)

Batch = tuple[np.ndarray, np.ndarray]  # Ids, and a gradient row for each.


@dataclass
class Letter:
    posted_at: int  # The number of collections before it.
    ids: np.ndarray
    gradients: np.ndarray
    is_reduced: bool = False  # All ranks hold these rows.

    @property
    def batch(self) -> Batch:
        return self.ids, self.gradients


class Mailbox:
    def __init__(self, shape: tuple[int, ...], padding_id: int | None) -> None:
        self.shape, self._padding_id = shape, padding_id
        self._letters: dict[int, Letter] = {}
        self._posts = self._collections = 0
        self._earlier_posts = 0  # Those before the last collection.

    def post(self, ids: np.ndarray, gradients: np.ndarray, handle: np.ndarray) -> np.ndarray:
        """Keep a copy of one lookup's gradient rows, and give their ticket."""
        return self._post(ids, gradients, handle, False)

    def post_reduced(self, ids: np.ndarray, rows: np.ndarray, handle: np.ndarray) -> np.ndarray:
        """Post a dense gradient that reached the optimizer, and so is the same on all ranks."""
        return self._post(ids, rows, handle, True)

    def _post(
        self, ids: np.ndarray, gradients: np.ndarray, handle: np.ndarray, is_reduced: bool
    ) -> np.ndarray:
        if not abs(handle.item(-1)) < MOVED:
            raise RuntimeError(DENSE_OPTIMIZER)
        ids = id_array(ids, self.shape[0]).reshape(-1)
        gradients = gradient_array(gradients).reshape(-1, self.shape[1])
        if self._padding_id is None:
            ids, gradients = ids.copy(), gradients.copy()
        else:
            ids, gradients = ids[ids != self._padding_id], gradients[ids != self._padding_id]
        if not (slots := slots_of(ranks_met())):
            raise RuntimeError(TOO_MANY)
        slot = slots[self._posts % len(slots)]
        self._posts += 1
        self._letters[slot] = Letter(self._collections, ids, gradients, is_reduced)
        return ticket_for(slot, bool(np.isfinite(gradients).all()))

    def _count_collection(self, slots: int = SLOTS) -> bool:
        """Return whether there were more posts than slots since the last one."""
        is_crowded = self._posts - self._earlier_posts > slots
        self._collections, self._earlier_posts = self._collections + 1, self._posts
        return is_crowded

    def collect(self, tickets: np.ndarray) -> list[Batch]:
        """The ids and gradient rows of each lookup."""
        return [(letter.ids, letter.gradients) for letter in self.claim(tickets)]

    def claim(self, tickets: np.ndarray) -> list[Letter]:
        """Take out this rank's letters that the tickets stand for, scaled as those are."""
        slots = slots_of(ranks_met())
        claimed = {slot: factor for slot, factor in factors_in(tickets).items() if slot in slots}
        is_crowded = self._count_collection(len(slots))
        if any(map(math.isnan, claimed.values())):  # Zeros that were scaled by inf claim nothing.
            claimed = {slot: claimed[slot] for slot in claimed if slot in self._letters}
        elif len(claimed) == len(slots) and is_crowded:
            raise RuntimeError(TOO_MANY)
        elif any(slot not in self._letters for slot in claimed):
            raise RuntimeError(GONE)
        letters = []
        for slot, factor in claimed.items():
            letter = self._letters.pop(slot)
            if factor != 1:
                letter.gradients *= np.float32(factor)
            letters.append(letter)
        for slot, letter in list(self._letters.items()):
            if self._collections - letter.posted_at >= PATIENCE:
                del self._letters[slot]
        return letters

    def joined(self, lookups: list[Batch]) -> Batch:
        """Several lookups as one."""
        if len(lookups) == 1:
            return lookups[0]
        nothing = np.zeros(0, np.int64), np.zeros((0, self.shape[1]), np.float32)
        ids, gradients = zip(nothing, *lookups)
        return np.concatenate(ids), np.concatenate(gradients)
