"""An Engine's state as Parameters with names: what checkpoints hold, and what attributes show."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, partial

import mindspore as ms
import numpy as np

from ms_optim.backends import memory
from ms_optim.checkpoints.compact import parts_of
from ms_optim.checkpoints.saved import (
    AVERAGED_KEY,
    FORMAT,
    FORMAT_KEY,
    GROUP_PREFIX,
    IDLE_PREFIX,
    WINDOW_KEY,
    identity,
)
from ms_optim.checkpoints.torch_classes import flags_of
from ms_optim.compiler.rates import of_group
from ms_optim.engine.engine import Engine
from ms_optim.engine.ranks.job import ranks_met
from ms_optim.engine.tables import windows_of_tables
from ms_optim.settings.declaration import StockState
from ms_optim.state.entries import DerivedEntry, Role, StateEntry
from ms_optim.state.idle import IdleEntry
from ms_optim.state.varying import VaryingView
from ms_optim.state.views import StateView


class Listing:
    """Names an Engine's state. `views` has every entry, and `listed` those that are saved."""

    def __init__(self, engine: Engine) -> None:
        self.engine, request = engine, engine.request
        shown = [entry for entry in engine.entries if entry.attribute]
        is_compact = request.options["compact_checkpoints"]
        compacted = [
            entry for entry in shown if is_compact and entry.places and not entry.is_shared
        ]
        groups = (
            DerivedEntry(GROUP_PREFIX + name, "", (), "int32", partial(int, group.number))
            for (name, _), group in zip(request.parameters, request.group_of_each)
            if request.has_own_rate(group)
        )
        refuse = partial(engine.averaging.refuse, "a checkpoint of the optimizer")
        entries: list[StateEntry | DerivedEntry] = [
            *shown,
            *(part for entry in compacted for part in parts_of(entry)),
            *_stock_state(engine),
            *groups,
            *_idle_marks(engine),
            *_flags(engine),
            *_owner_of_window(engine),
            *identity(request.declaration.name, refuse),
        ]
        self.views = {entry.key: StateView.onto(entry, engine.counts) for entry in entries}
        self._file_keys = _suffixed(engine)
        for key, view in self.views.items():
            view.copies = engine.copies
            if key in self._file_keys:
                view.name = self._file_keys[key]
        left_out = {*compacted, *(entry for entry in shown if entry.role is Role.UNSAVED)}
        saved = {key: view for key, view in self.views.items() if view.entry not in left_out}
        windows = {
            key: VaryingView.onto(key, each.read_window, each.write_window)
            for key, each in windows_of_tables(engine).items()
        }
        self._listed: dict[str, ms.Parameter] = {**engine.scalars.saved, **saved, **windows}
        self._withheld = {
            position: {key: self._listed.pop(key) for key in keys if key in self._listed}
            for position, keys in _keys_of_idle_state(engine).items()
        }
        counters = request.declaration.stock.counters
        # The names of the scalars, by the attributes that show them.
        self.scalars = {name: name for name in engine.scalars}
        self.scalars.update({each.attribute: each.key for each in counters})

    @property
    def listed(self) -> dict[str, ms.Parameter]:
        """What checkpoints hold. That leaves out an idle parameter's state, until it is written."""
        for position in self.engine.idle.holding & self._withheld.keys() if self._withheld else ():
            views = self._withheld.pop(position)
            for view in views.values():
                view.name = self._path + view.name
            self._listed.update(views)
        return self._listed

    @property
    def _path(self) -> str:
        """What a Cell that adopted the optimizer has put before the names that it listed."""
        return self.engine.scalars["global_step"].name.removesuffix("global_step")

    def keep_views_of(self, earlier: Listing) -> None:
        """Go on with the Parameters that users hold, as views of this Engine's state."""
        for key, view in self.views.items():
            if key in earlier.listed:
                self.views[key] = earlier.views[key].follow(view)
                if key in self._listed:
                    self._listed[key] = self.views[key]
            elif key in self._listed:
                view.name = self._path + view.name
        self.engine.copies.take_over(earlier.engine.copies, self.views)

    @cached_property
    def attributes(self) -> dict[str, list[StateView]]:
        """The views that each attribute, such as `exp_avg`, lists."""
        by_attribute: dict[str, list[StateView]] = {}
        for view in sorted(self.views.values(), key=lambda each: each.entry.position):
            by_attribute.setdefault(view.entry.attribute, []).append(view)
        return by_attribute

    def attribute(self, name: str) -> ms.ParameterTuple:
        return self.engine.copies.handed_out(name, self.attributes[name])

    def write_attribute(self, name: str, values: list[ms.Tensor]) -> None:
        views = self.attributes[name]
        if len(values) != len(views):
            raise ValueError(f"{name} has {len(views)} entries, got {len(values)}")
        for view, each in zip(views, values):
            each = each.init_data() if each.has_init else each
            if not np.array_equal(memory.to_numpy(each), view.asnumpy()):
                view.assign_value(each)

    def snapshot(self) -> dict[str, ms.Parameter]:
        """Return a copy of the state, without the weights.

        That is safe inside `averaged()` too, where it notes which weights must not resume it.
        """
        self.engine.copies.write_back()
        gathered = self.engine.gather_sharded_state(self.listed)
        arrays = {entry.key: array for entry, array in gathered.items()}
        arrays[FORMAT_KEY] = np.array(FORMAT, np.int32)
        arrays = {
            key: arrays[key] if key in arrays else each.asnumpy().copy()
            for key, each in self.listed.items()
        }
        if WINDOW_KEY in arrays and not arrays[WINDOW_KEY].any():
            del arrays[WINDOW_KEY]
        if (mark := self.engine.averaging.mark()) is not None:
            arrays[AVERAGED_KEY] = np.array(mark, np.int32)
        arrays = {self._file_keys.get(key, key): array for key, array in arrays.items()}
        return {key: memory.parameter_over(array, key) for key, array in arrays.items()}


def _keys_of_idle_state(engine: Engine) -> dict[int, list[str]]:
    derived = engine.request.declaration.stock.derived
    keys = {
        position: [each.prefix + engine.request.parameters[position][0] for each in derived]
        for position in engine.idle_positions
    }
    for entry in engine.entries:
        if isinstance(entry, IdleEntry):
            keys[entry.position].append(entry.key)
    return keys


def _idle_marks(engine: Engine) -> Iterator[DerivedEntry]:
    def is_left_out(position: int) -> bool:
        return position not in engine.idle.holding

    for position in sorted(engine.idle_positions):
        key = IDLE_PREFIX + engine.request.parameters[position][0]
        yield DerivedEntry(key, "", (), "int32", partial(is_left_out, position))


def _suffixed(engine: Engine) -> dict[str, str]:
    """Return the keys that the stock class writes with a suffix, by ours."""
    declaration = engine.request.declaration
    suffixes = declaration.imports.suffixes if declaration.stock.saves_suffixes else {}
    names = [name for name, _ in engine.request.parameters]
    return {prefix + name: name + suffix for suffix, prefix in suffixes.items() for name in names}


def _owner_of_window(engine: Engine) -> Iterator[DerivedEntry]:
    """Yield whose gradients the open window holds. One rank that saves cannot ask the others."""
    ranks = ranks_met()

    def owner() -> np.ndarray:
        exchange = engine.surroundings.exchange
        return np.array([ranks.own, ranks.count] if exchange and exchange.is_local else [0, 0])

    if ranks.count > 1 and engine.request.options["accumulate"] > 1 and not engine.runs:
        yield DerivedEntry(WINDOW_KEY, "", (2,), "int32", owner)


def _flags(engine: Engine) -> Iterator[DerivedEntry]:
    """Yield each group's flags, for a class that loads all of its settings, as torch's do."""
    for group in engine.request.groups if engine.request.all_live else ():
        for flag, value in flags_of(group.settings).items():
            yield DerivedEntry(of_group(flag, group.number), "", (), "int32", partial(int, value))


def _stock_state(engine: Engine) -> Iterator[DerivedEntry]:
    """Yield what the stock class needs, beyond our own state, to resume from our checkpoints."""

    def value(state: StockState, position: int) -> float:
        return state.value(engine.counts.of(position))

    declaration, keys = engine.request.declaration, {each.key for each in engine.entries}
    stock = declaration.stock
    for kind in declaration.rule.states if stock.saves_every_state else ():
        for name, _ in engine.request.parameters:
            if (key := (kind.prefix or f"{kind.name}.") + name) not in keys:
                yield DerivedEntry(key, "", (1,), "float32", float)
    for key, name in stock.shared:
        first = next(each for each in engine.entries if each.prefix == f"{name}.")
        yield DerivedEntry(key, "", (1,), "float32", first.read)
    for name, weight in engine.request.parameters if stock.saves_every_master else ():
        if (key := f"master.{name}") not in keys:
            yield DerivedEntry(key, "", weight.shape, "float32", partial(memory.to_numpy, weight))
    for state in stock.derived:
        for position, (name, parameter) in enumerate(engine.request.parameters):
            compute = partial(value, state, position)
            key, shape = state.prefix + name, parameter.shape
            yield DerivedEntry(key, state.attribute, shape, "float32", compute)
