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
# The spacing of a dtype's values above 1, and the power of two below which we take it to be even.
_SPACINGS = {"bfloat16": (2.0**-7, 2.0**-100), "float16": (2.0**-10, 2.0**-14)}
# Between two weights. With more, a code could come so near a neighbour as to round to it.
_STEPS_OF_A_SPLIT = 253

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

    @property
    def format(self) -> str:
        return self.slot.dtype

    def decode(self) -> Symbol:
        return read(self.slot)

    def encode(self, value: Value, seed: Symbol | None) -> Writes:
        """Without a seed, rounds to the nearest."""
        if self.slot.dtype == "bfloat16" and seed is not None:
            value = formats.stochastic_bfloat16(value, formats.noise(seed))
        return [(self.slot, value)]


@dataclass(frozen=True)
class Blockwise:
    """A byte for each value: a small float, relative to the largest in its block.

    Unsigned codes span twice the exponents of signed ones, as a second moment does beside a first.
    Rounding is stochastic, or a slow average would never move.
    """

    name: str
    format: str  # "int8" or "uint8".

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (
            Slot(self.name, Level.ELEMENT, self.format),
            Slot(f"{self.name} scale", Level.ELEMENT, per_block=True),
        )

    @property
    def _top(self) -> float:
        return formats.TOP - formats.OFFSETS[self.format]

    def decode(self) -> Symbol:
        codes, scale = map(read, self.slots)
        return formats.unpacked(codes, self.format) * (1 / self._top) * scale

    def encode(self, value: Value, seed: Symbol | None) -> Writes:
        scale = formats.block_maximum(F.abs(value))
        value = value if self.format == "int8" else F.abs(value)
        # A little more, so that the largest value gets the top code, and decodes exactly.
        factor = self._top * (1 + 2.0**-22) / F.maximum(scale, _SMALLEST_NORMAL)
        uniform = 0.5 if seed is None else formats.noise(seed)
        return list(zip(self.slots, (formats.packed(value * factor, uniform, self.format), scale)))


@dataclass(frozen=True)
class Split:
    """A master as its weight and one more byte, which says where it lies between two weights."""

    dtype: str  # The weight's.
    slots = (Slot("master", Level.ELEMENT, "int8"),)

    @property
    def format(self) -> str:
        return f"beyond_{self.dtype}"

    def _binade(self, weight: Value) -> Symbol:
        return formats.binade(weight, _SPACINGS[self.dtype][1])

    @property
    def _step(self) -> float:
        """Of a code, for weights from 1 to 2."""
        return _SPACINGS[self.dtype][0] / _STEPS_OF_A_SPLIT

    def decode(self) -> Symbol:
        weight = read(weight_slot(self.dtype))
        return weight + read(self.slots[0]) * self._step * self._binade(weight)

    def dithered(self, value: Value, seed: Symbol) -> Symbol:
        """Rounding this to the nearest code rounds `value` without bias."""
        nearly_rounded = value * (1 + _SPACINGS[self.dtype][0] / 4)
        return value + (formats.noise(seed) - 0.5) * self._step * self._binade(nearly_rounded)

    def encode(self, value: Value, seed: None) -> Writes:
        weight = formats.rounded(value, self.dtype)
        rest = (value - weight) * formats.inverse_of_binade(self._binade(weight))
        return [(self.slots[0], F.floor(rest * ((1 - 2.0**-20) / self._step) + 0.5))]


Codec = Plain | Blockwise | Split
SMALL_CODECS: tuple[Codec, ...] = (
    Plain(Slot("", Level.ELEMENT, "bfloat16")),
    *(Blockwise("", dtype) for dtype in formats.OFFSETS),
    *map(Split, _SPACINGS),
)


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
        return Blockwise(name, "int8" if state.compress == "signed" else "uint8")
    return Plain(Slot(name, Level.ELEMENT, dtype))


def precision_of(dtype: str) -> str:
    """The dtype that a rule computes the elements of such a weight in."""
    return "float64" if dtype == "float64" else "float32"


@dataclass(frozen=True)
class Weight:
    """The parameter, with a master of 24 or 32 bits if it has one."""

    dtype: str
    master_bits: int | None

    @property
    def precision(self) -> str:
        return precision_of(self.dtype)

    @property
    def master(self) -> Plain | Split | None:
        return {None: None, 24: Split(self.dtype), 32: Plain(MASTER)}[self.master_bits]

    def decode(self) -> Symbol:
        own = read(weight_slot(self.dtype))
        if not isinstance(self.master, Plain):
            return self.master.decode() if self.master else own
        # A master that does not round to the weight is stale: the user has set the weight.
        master = read(MASTER)
        return F.where(formats.rounded(master, self.dtype) == own, master, own)

    def encode(self, value: Value, seed: Symbol | None) -> Writes:
        own = weight_slot(self.dtype)
        if self.master is None:
            return Plain(own).encode(value, seed)
        if isinstance(self.master, Plain):
            return [(MASTER, value), (own, value)]
        value = value if seed is None else self.master.dithered(value, seed)
        return [*self.master.encode(value, None), (own, formats.rounded(value, self.dtype))]
