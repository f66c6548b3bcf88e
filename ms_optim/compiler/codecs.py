"""How state and weights lie in memory. A rule sees the same numbers whatever is chosen here."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from ms_optim.language import formats
from ms_optim.language.axes import Outline, Without, long_axes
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


class Split(ABC):
    """A master as its weight and one more byte, which says where it lies between two weights."""

    dtype: str  # The weight's.
    slots = (Slot("master", Level.ELEMENT, "int8"),)

    @property
    def format(self) -> str:
        return f"beyond_{self.dtype}"

    def decode(self) -> Symbol:
        return self._joined(read(weight_slot(self.dtype)), read(self.slots[0]))

    def encode(self, value: Value, seed: Symbol | None) -> Writes:
        """Without a seed there is only the byte, for the weight that is nearest to `value`."""
        if seed is None:
            return [(self.slots[0], self._nearest_byte(value))]
        weight, byte = self._parted(value, formats.noise(seed))
        return [(self.slots[0], byte), (weight_slot(self.dtype), weight)]

    def as_stored(self, value: Value, uniform: Value) -> Symbol:
        return self._joined(*self._parted(value, uniform))

    @abstractmethod
    def _joined(self, weight: Symbol, byte: Symbol) -> Symbol: ...

    @abstractmethod
    def _parted(self, value: Value, uniform: Value) -> tuple[Symbol, Symbol]:
        """The weight and the byte, without bias."""

    @abstractmethod
    def _nearest_byte(self, value: Value) -> Symbol: ...


class _SplitBfloat16(Split):
    """The first three bytes of a float32, so that coding takes a few integer operations."""

    dtype = "bfloat16"

    def as_stored(self, value: Value, uniform: Value) -> Symbol:
        """A third byte is one only once it is in memory, so it cannot be joined before."""
        return formats.stochastic_24_bits(value, uniform)

    def _joined(self, weight: Symbol, byte: Symbol) -> Symbol:
        return formats.with_third_byte(weight, byte)

    def _parted(self, value: Value, uniform: Value) -> tuple[Symbol, Symbol]:
        master = formats.stochastic_24_bits(value, uniform)
        return formats.first_bytes(master), formats.third_byte(master)

    def _nearest_byte(self, value: Value) -> Symbol:
        weight, byte = self._parted(value, 0.5)
        # Rounding twice can reach the next weight.
        return F.where(weight == formats.rounded(value, self.dtype), byte, 127)


class _SplitFloat16(Split):
    """Steps of the weight's spacing, which go on below float16's smallest normal number."""

    dtype = "float16"
    _SPACING = 2.0**-10  # Of weights from 1 to 2.
    _STEP = _SPACING / 253  # With more, a byte could come so near a neighbour as to round to it.

    def _binade(self, weight: Value) -> Symbol:
        return formats.binade(weight, 2.0**-14)

    def _joined(self, weight: Symbol, byte: Symbol) -> Symbol:
        return weight + byte * self._STEP * self._binade(weight)

    def _parted(self, value: Value, uniform: Value) -> tuple[Symbol, Symbol]:
        nearly_rounded = value * (1 + self._SPACING / 4)
        dithered = value + (uniform - 0.5) * self._STEP * self._binade(nearly_rounded)
        return formats.rounded(dithered, self.dtype), self._nearest_byte(dithered)

    def _nearest_byte(self, value: Value) -> Symbol:
        weight = formats.rounded(value, self.dtype)
        rest = (value - weight) * formats.inverse_of_binade(self._binade(weight))
        return F.floor(rest * ((1 - 2.0**-20) / self._STEP) + 0.5)


SPLITS = {each.dtype: each for each in (_SplitBfloat16(), _SplitFloat16())}

Codec = Plain | Blockwise | Split
SMALL_CODECS: tuple[Codec, ...] = (
    Plain(Slot("", Level.ELEMENT, "bfloat16")),
    *(Blockwise("", dtype) for dtype in formats.OFFSETS),
    *SPLITS.values(),
)


def codec_of(state: State, dtype: str, precision: str, outline: Outline = ()) -> Codec:
    name = f"state {state.name}"
    if callable(state.shape):
        return Plain(Slot(name, Level.MATRIX, precision, shape=state.shape))
    if state.axis is not None:
        shape, folded = Without(state.axis), long_axes(state.axis, outline)
        return Plain(Slot(name, Level.ELEMENT, precision, shape=shape, folded=folded))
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
    def rounded_to(self) -> str:
        """The dtype that can lose a small update. Stochastic rounding keeps it, on average."""
        return "float16" if self.dtype == "float16" and self.master is None else self.precision

    @property
    def master(self) -> Plain | Split | None:
        if self.master_bits is None:
            return None
        return SPLITS[self.dtype] if self.master_bits == 24 else Plain(MASTER)

    def decode(self) -> Symbol:
        own = read(weight_slot(self.dtype))
        if not isinstance(self.master, Plain):
            return self.master.decode() if self.master else own
        # A master that does not round to the weight is stale: the user has set the weight.
        master = read(MASTER)
        return F.where(formats.rounded(master, self.dtype) == own, master, own)

    def as_stored(self, value: Value, seed: Symbol | None) -> Value:
        """Return what `decode` gives once `value` has been encoded."""
        if isinstance(self.master, Split):
            assert seed is not None
            return self.master.as_stored(value, formats.noise(seed))
        if self.rounded_to == "float16":
            return formats.rounded(value, self.dtype)
        return self.encode(value, seed)[0][1]

    def encode(self, value: Value, seed: Symbol | None) -> Writes:
        own = weight_slot(self.dtype)
        if self.master is None:
            return Plain(own).encode(value, seed)
        if isinstance(self.master, Plain):
            return [(MASTER, value), (own, value)]
        assert seed is not None
        return self.master.encode(value, seed)
