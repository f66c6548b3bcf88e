"""What host and device tables share: the rule, its settings, and state by name."""

from __future__ import annotations

from collections.abc import Mapping

import mindspore as ms
import numpy as np

from ms_optim.backends.memory import to_numpy
from ms_optim.checkpoints.saved import StateError
from ms_optim.language.rule import Settings
from ms_optim.settings.declaration import REQUIRED, declaration_of, defaults_of
from ms_optim.settings.groups import Group, default_settings
from ms_optim.settings.options import OPTIONS, requested_backend
from ms_optim.settings.request import TableForm
from ms_optim.sparse.batches import Ids, id_array
from ms_optim.sparse.rows.rule import row_rule


def weight_array(weights: object) -> np.ndarray:
    array = weights.asnumpy() if isinstance(weights, ms.Tensor) else weights
    if not isinstance(array, np.ndarray) or array.dtype != np.float32:
        found = getattr(array, "dtype", type(array).__name__)
        raise TypeError(f"weights must be a float32 array, got {found}")
    if array.ndim != 2 or not array.size:
        raise ValueError(f"weights must have rows and columns, got shape {array.shape}")
    return array


def _checked_settings(optimizer: type, given: Settings, table: TableForm) -> Settings:
    declaration = declaration_of("optimizer", optimizer)
    if options := sorted({*OPTIONS, "state_dtype"} & given.keys()):
        raise TypeError(
            f"a table takes its rule's settings, but not the option {options[0]!r}; "
            "leave it out, or use a sparse embedding and pass it to the optimizer"
        )
    settings = {**defaults_of(optimizer), **given}
    for name, value in settings.items():
        if isinstance(value, ms.nn.Cell):
            raise TypeError(f"{name} must be a number, a list or one of ms_optim.schedules")
    known = {name: value for name, value in settings.items() if value is not REQUIRED}
    group = Group(0, (), declaration, default_settings(declaration, known))
    return {**group.settings, **group.overrides_for(table)}


class Table:
    """A subclass keeps the arrays of `_rule`, and `_count`: an int64 array of one number."""

    _count: np.ndarray

    def __init__(
        self, shape: tuple[int, ...], optimizer: type, backend: str, given: Mapping[str, object]
    ) -> None:
        self.shape, self._optimizer = shape, optimizer
        self._requested = requested_backend(backend)
        settings = _checked_settings(optimizer, given, TableForm("table", shape))
        declaration = declaration_of("optimizer", optimizer)
        self._rule = row_rule(declaration, settings, shape, declaration.stock.is_lazy is True)
        numbers = {**settings, "t": lambda step: step + 1}
        sources = [numbers[name] for name in self._rule.inputs]
        self._fixed = np.array([0.0 if callable(each) else each for each in sources], np.float64)
        self._changing = [(index, each) for index, each in enumerate(sources) if callable(each)]
        self._inputs = self._fixed.copy()

    @property
    def _facts(self) -> tuple[object, ...]:
        """What the ranks of a job compare: the rule, and the numbers of its next update."""
        self.flush()
        self._set_inputs()
        rule = self._rule
        return self._optimizer.__name__, rule.names, rule.first_values, self._inputs.tolist()

    @property
    def step(self) -> int:
        """How many updates have been applied."""
        self.flush()
        return int(self._count[0])

    def flush(self) -> None:
        """Wait until every update that this process has asked for is in the table."""
        raise NotImplementedError

    def _arrays_on_host(self) -> list[np.ndarray]:
        """The weights and the state themselves, or copies from a device."""
        raise NotImplementedError

    def _put_back(self, arrays: list[np.ndarray]) -> None:
        """Keep the changes made to `_arrays_on_host()`."""

    def _set_inputs(self, rate: float | None = None) -> None:
        self._inputs[:] = self._fixed
        for index, schedule in self._changing:
            self._inputs[index] = schedule(int(self._count[0]))
        if rate is not None and "lr" in (names := self._rule.inputs):
            self._inputs[names.index("lr")] = rate

    def _named_arrays(self) -> dict[str, np.ndarray]:
        self.flush()
        return dict(zip(self._rule.names, self._arrays_on_host()))

    def _saved_array(self, name: str) -> np.ndarray:
        return {**self._named_arrays(), "step": self._count}[name]

    def read_rows(self, ids: Ids) -> dict[str, np.ndarray]:
        """A copy of these rows of the weights and of each state, by name."""
        ids = id_array(ids, self.shape[0])
        return {name: array[ids] for name, array in self._named_arrays().items()}

    def write_rows(self, ids: Ids, rows: Mapping[str, object]) -> None:
        """Put in what `read_rows` gave, from this table or from one with the same rule."""
        ids = id_array(ids, self.shape[0])
        arrays = self._named_arrays()
        shapes = {name: ids.shape + array.shape[1:] for name, array in arrays.items()}
        for name, values in _fitting(rows, shapes).items():
            arrays[name][ids] = values
        self._put_back(list(arrays.values()))

    def state_dict(self) -> dict[str, np.ndarray]:
        """A copy of the weights, of each state and of `step`, by name."""
        arrays = {**self._named_arrays(), "step": self._count.reshape(())}
        return {name: array.copy() for name, array in arrays.items()}

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Load `state_dict()`'s result: all of it or, after an error, nothing."""
        arrays = {**self._named_arrays(), "step": self._count.reshape(())}
        shapes = {name: array.shape for name, array in arrays.items()}
        for name, values in _fitting(state, shapes).items():
            arrays[name][...] = values
        self._put_back(list(arrays.values()))


def _fitting(
    given: Mapping[str, object], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, np.ndarray]:
    if set(given) != set(shapes):
        raise StateError(
            f"this table holds {sorted(shapes)}, got {sorted(given)}; "
            "load the state of a table with the same optimizer class"
        )
    arrays = {name: to_numpy(given[name]) for name in shapes}
    for name, array in arrays.items():
        if array.shape != shapes[name] or array.dtype.kind not in "fiu":
            raise StateError(
                f"{name!r} must be numbers of shape {shapes[name]}, "
                f"got {array.dtype} of shape {array.shape}"
            )
    return arrays
