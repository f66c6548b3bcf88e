"""How state and weights lie in memory. A rule sees the same numbers whatever is chosen here."""

from __future__ import annotations

from dataclasses import dataclass

from ms_optim.language import formats
from ms_optim.language.functions import F
from ms_optim.language.nodes import Level, Slot
from ms_optim.language.rule import State
from ms_optim.language.symbols import Symbol, Value, read

MASTER = Slot("master", Level.ELEMENT)
_SMALLEST_NORMAL = 2.0**-126

Writes = list[tuple[Slot, Value]]


def weight_slot(dtype: str) -> Slot:
    return Slot("weight", Level.ELEMENT, dtype)


@dataclass(frozen=True)
class Plain:
    """A value kept as it is, or for bfloat16 rounded without bias."""

    slot: Slot

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (self.slot,)

    def decode(self) -> Symbol:
        return read(self.slot)

    def encode(self, value: Value, seed: Symbol | None) -> Writes:
        """Without a seed, rounds to the nearest."""
        if self.slot.dtype == "bfloat16" and seed is not None:
            value = formats.stochastic_bfloat16(value, formats.noise(seed))
        return [(self.slot, value)]


@dataclass(frozen=True)
class Blockwise:
    """A byte for each value, relative to the largest in its block.

    Signed values are `scale * (code / 127)**2` and non-negative ones `scale * (code / 255)**4`,
    so a moment and the root of a second moment get about the same steps. Rounding is stochastic,
    or a slow average would never move.
    """

    name: str
    signed: bool

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (
            Slot(self.name, Level.ELEMENT, "int8" if self.signed else "uint8"),
            Slot(f"{self.name} scale", Level.ELEMENT, per_block=True),
        )

    @property
    def _top(self) -> int:
        return 127 if self.signed else 255

    def decode(self) -> Symbol:
        codes, scale = map(read, self.slots)
        root = codes * (1 / self._top)
        return root * abs(root) * scale if self.signed else (root**2) ** 2 * scale

    def encode(self, value: Value, seed: Symbol | None) -> Writes:
        size = F.abs(value)
        scale = formats.block_maximum(size)
        root = F.sqrt(size * (1 / F.maximum(scale, _SMALLEST_NORMAL)))
        uniform = 0.5 if seed is None else formats.noise(seed)
        code = F.floor((root if self.signed else F.sqrt(root)) * self._top + uniform)
        # The block's largest value keeps the top code, so decoding and encoding again is exact.
        code = F.where((size < scale) & (code < self._top), code, self._top)
        if self.signed:
            code = F.where(size > value, -code, code)
        else:  # A second moment that fell to zero would blow up the update.
            code = F.where(code < 1, size > 0, code)
        return list(zip(self.slots, (code, scale)))


Codec = Plain | Blockwise


def codec_of(state: State, dtype: str, precision: str) -> Codec:
    name = f"state {state.name}"
    if state.shape is not None:
        return Plain(Slot(name, Level.MATRIX, precision, shape=state.shape))
    if state.per != "element":
        return Plain(
            Slot(name, Level.TENSOR, precision if state.dtype == "float32" else state.dtype)
        )
    if dtype == "float32" or state.compress in ("never", "unsafe"):
        dtype = precision
    if dtype == "int8":
        return Blockwise(name, signed=state.compress == "signed")
    return Plain(Slot(name, Level.ELEMENT, dtype))


def precision_of(dtype: str) -> str:
    """The dtype that a rule computes the elements of such a weight in."""
    return "float64" if dtype == "float64" else "float32"


@dataclass(frozen=True)
class Weight:
    """The parameter, with a float32 master if it has one."""

    dtype: str
    has_master: bool

    @property
    def precision(self) -> str:
        return precision_of(self.dtype)

    def decode(self) -> Symbol:
        own = read(weight_slot(self.dtype))
        if not self.has_master:
            return own
        # A master that does not round to the weight is stale: the user has set the weight.
        master = read(MASTER)
        return F.where(formats.rounded(master, self.dtype) == own, master, own)

    def encode(self, value: Value, seed: Symbol | None) -> Writes:
        if self.has_master:
            return [(MASTER, value), (weight_slot(self.dtype), value)]
        return Plain(weight_slot(self.dtype)).encode(value, seed)
