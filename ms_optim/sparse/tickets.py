"""The gradient of a table's handle: tickets, made so that any edit but a plain factor shows.

A ticket is `VALUE` in its lookup's slot, and `-VALUE / CHECK_SHARE` in the last element. Sums and
multiples of tickets keep that proportion, and say by what to multiply each lookup's rows. Clipping
cannot see the rows, so it must not pass for a factor: `VALUE` is so large that every limit is
exceeded, and leaves a factor that nobody would choose. native/cuda_mail.h makes the same checks.
"""

from __future__ import annotations

import math

import numpy as np

from ms_optim.engine.ranks.job import Ranks

TICKETS = 1024  # The handle's size.
SLOTS = TICKETS - 1
# No round limit is this times a power of two. Its square leaves float32 room for a factor of 3,000.
VALUE = 167 * 2.0**45
CHECK_SHARE, CHECK_TOLERANCE = 1024, 0.01
LARGEST_FACTOR = 2.0**22  # Beyond this and its inverse, only a loss scale's power of two.
# Not 0, so that a penalty or decay on every trainable parameter shows in the handle's gradient.
AT_REST = 2.0**-40
MOVED = 1024 * AT_REST

EDITED = (
    "a sparse embedding's gradient was clipped or edited, but only stands for the rows' gradients, "
    "so it can only be added or multiplied by a number other than 0; pass clip_norm or "
    "weight_decay to the optimizer instead, or leave the embedding's handle out of the edit"
)


def check_tickets(shape: tuple[int, ...]) -> None:
    if shape != (TICKETS,):
        raise ValueError(f"a sparse embedding's gradient has shape {(TICKETS,)}, got {shape}")


def ticket_for(slot: int, is_finite: bool) -> np.ndarray:
    """Make a ticket. It has a NaN if its rows are not finite, for checks of overflow to find."""
    ticket = np.zeros(TICKETS, np.float32)
    ticket[slot], ticket[SLOTS] = VALUE, -VALUE / CHECK_SHARE if is_finite else np.nan
    return ticket


def slots_of(ranks: Ranks) -> range:
    """Return this rank's slots. No two ranks share one, and all have equally many."""
    return range(ranks.own, SLOTS - SLOTS % ranks.count, ranks.count)


def has_other_ranks(tickets: np.ndarray, ranks: Ranks) -> bool:
    """Tell whether other ranks' tickets were added to these."""
    slots = np.flatnonzero(np.isfinite(tickets[:SLOTS]) & (tickets[:SLOTS] != 0))
    return bool((slots % ranks.count != ranks.own).any())


def factors_in(tickets: np.ndarray) -> dict[int, float]:
    """Return the factor of each slot that is claimed, or raise if the tickets were edited."""
    check_tickets(tickets.shape)
    slots = (tickets[:SLOTS] != 0).nonzero()[0].tolist()
    factors = [tickets.item(slot) / VALUE for slot in slots]
    # Where the norm overflows, a clip multiplies by 0. Only the signs of the zeros show a ticket.
    if not slots and np.signbit(tickets[0]) != np.signbit(tickets[SLOTS]):
        raise RuntimeError(EDITED)
    if not any(map(math.isnan, factors)):
        excess = abs(sum(factors) + tickets.item(SLOTS) * CHECK_SHARE / VALUE)
        if excess > CHECK_TOLERANCE * sum(map(abs, factors)) or not all(map(_is_meant, factors)):
            raise RuntimeError(EDITED)
    return dict(zip(slots, factors))


def _is_meant(factor: float) -> bool:
    size = abs(factor)
    return 1 / LARGEST_FACTOR <= size <= LARGEST_FACTOR or math.frexp(size)[0] == 0.5
