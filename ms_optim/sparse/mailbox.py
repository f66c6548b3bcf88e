"""Carries row gradients from the backward pass to the optimizer.

A gradient has its Parameter's shape, and MindSpore drops or reorders a backward pass's writes to
other Parameters. So a lookup's backward leaves its rows here, and gives a small Parameter, the
*handle*, a one-hot gradient: the ticket for them. Autodiff adds the tickets of several lookups,
which orders the optimizer after all of them, and scaling that gradient scales the rows.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from ms_optim.sparse.batches import gradient_array, id_array

TICKETS = 1024
# Steps that unclaimed rows are kept for. A graph of several steps may post a later one's early.
PATIENCE = 32
DENSE_OPTIMIZER = (
    "an optimizer from outside ms_optim was given a sparse embedding, and cannot train it; "
    "use one of ms_optim's, and build the network again"
)
TOO_MANY = (
    f"one gradient holds at most {TICKETS - 1} lookups into a table; look up many ids at once"
)
GONE = (
    "the rows of this gradient are gone; a sparse embedding's gradient can be used "
    f"once, and within {PATIENCE} steps"
)

Batch = tuple[np.ndarray, np.ndarray]  # Ids, and a gradient row for each.


def check_tickets(shape: tuple[int, ...]) -> None:
    if shape != (TICKETS,):
        raise ValueError(f"a sparse embedding's gradient has shape {(TICKETS,)}, got {shape}")


@dataclass
class Letter:
    posted_at: int  # The number of collections before it.
    ids: np.ndarray
    gradients: np.ndarray


class Mailbox:
    def __init__(self, shape: tuple[int, ...], padding_id: int | None) -> None:
        self._shape, self._padding_id = shape, padding_id
        self._letters: dict[int, Letter] = {}
        self._numbers = itertools.count()
        self._collections = 0

    def post(self, ids: np.ndarray, gradients: np.ndarray, handle: np.ndarray) -> np.ndarray:
        """Keep a copy of one lookup's gradient rows, and give their ticket."""
        if handle.any():
            raise RuntimeError(DENSE_OPTIMIZER)
        ids = id_array(ids, self._shape[0]).reshape(-1)
        gradients = gradient_array(gradients).reshape(-1, self._shape[1])
        if self._padding_id is None:
            ids, gradients = ids.copy(), gradients.copy()
        else:
            ids, gradients = ids[ids != self._padding_id], gradients[ids != self._padding_id]
        slot = next(self._numbers) % TICKETS
        self._letters[slot] = Letter(self._collections, ids, gradients)
        ticket = np.zeros(TICKETS, np.float32)
        ticket[slot] = 1
        return ticket

    def collect(self, tickets: np.ndarray) -> list[Batch]:
        """The ids and gradient rows of each lookup."""
        check_tickets(tickets.shape)
        claimed = tickets.nonzero()[0].tolist()
        if len(claimed) == TICKETS and np.isnan(tickets).any():  # Zeros that were scaled by inf.
            claimed = [slot for slot in claimed if slot in self._letters]
        elif len(claimed) == TICKETS:
            raise RuntimeError(TOO_MANY)
        elif any(slot not in self._letters for slot in claimed):
            raise RuntimeError(GONE)
        lookups = []
        for slot in claimed:
            letter = self._letters.pop(slot)
            if tickets[slot] != 1:
                letter.gradients *= tickets[slot]
            lookups.append((letter.ids, letter.gradients))
        self._collections += 1
        for slot, letter in list(self._letters.items()):
            if self._collections - letter.posted_at >= PATIENCE:
                del self._letters[slot]
        return lookups

    def joined(self, lookups: list[Batch]) -> Batch:
        """Several lookups as one."""
        if len(lookups) == 1:
            return lookups[0]
        nothing = np.zeros(0, np.int64), np.zeros((0, self._shape[1]), np.float32)
        ids, gradients = zip(nothing, *lookups)
        return np.concatenate(ids), np.concatenate(gradients)
