"""Translates torch's arguments and groups for one of our optimizers. It holds no mathematics."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import ClassVar

import mindspore as ms

from ms_optim.cell.optimizer import Gradients, Optimizer
from ms_optim.checkpoints import loading
from ms_optim.checkpoints.listing import Listing
from ms_optim.checkpoints.loading import Loading, Strictness
from ms_optim.checkpoints.torch_layouts import nested
from ms_optim.engine.building import build_engine
from ms_optim.language.rule import Settings
from ms_optim.protocols import Tensor
from ms_optim.settings import checks
from ms_optim.settings.declaration import Argument, Declaration, Stock, StockCounter
from ms_optim.settings.groups import UnknownKeyError, as_list
from ms_optim.settings.options import MODIFIERS, OPTIONS
from ms_optim.settings.request import Request
from ms_optim.support.signals import signals_held

Changes = Mapping[str, object] | Iterable[tuple[str, object]]


class ParamGroup(dict[str, object]):
    """A dict whose changes reach the optimizer. `apply(changes)` takes them all, or raises."""

    def __init__(self, apply: Callable[[dict[str, object]], None], items: Changes) -> None:
        super().__init__(items)
        self._apply = apply

    def update(self, changes: Changes = (), /, **more: object) -> None:  # type: ignore[override]
        self._apply(dict(changes, **more))

    def __setitem__(self, key: str, value: object) -> None:
        self.update({key: value})

    def __ior__(self, changes: Changes) -> ParamGroup:  # type: ignore[override, misc]
        self.update(changes)
        return self

    def setdefault(self, key: str, default: object = None) -> object:
        if key not in self:
            self[key] = default
        return self[key]

    def show(self, items: Changes) -> None:
        """What the optimizer holds now."""
        super().update(items)

    def __reduce__(self) -> tuple[type, tuple[dict[str, object]]]:
        return dict, (dict(self),)


_UNSET = 0.0  # Of `initial_lr`, which schedulers put into a group, and checkpoints keep.


class TorchStyle(Optimizer):
    """Goes before one of our classes among the bases."""

    _names: ClassVar[Mapping[str, str | tuple[str, str]]] = {}  # Ours for torch's, if they differ.
    _fixed: ClassVar[Settings] = {}  # What makes our rule torch's.
    _state_names: ClassVar[Mapping[str, str]] = {}  # Theirs for ours.
    _count_name: ClassVar[str | None] = "step_t"

    def _declared(self) -> Declaration:
        own = super()._declared()
        names, states = self._state_names, own.rule.states
        renamed = tuple(
            replace(each, attribute=names[each.name], prefix=f"{names[each.name]}.")
            if each.name in names
            else each
            for each in states
        )
        aliases = {each.prefix or f"{each.name}.": each.name for each in states}
        counters = (StockCounter(name, name, dtype="int32"),) if (name := self._count_name) else ()
        return replace(
            own,
            arguments={**own.arguments, "initial_lr": Argument(checks.NON_NEGATIVE, _UNSET)},
            rule=replace(own.rule, states=renamed),
            stock=Stock(exempts_norm_layers=False, derived=own.stock.derived, counters=counters),
            imports=replace(own.imports, prefixes={**own.imports.prefixes, **aliases}),
        )

    def _configure_as_torch(self, arguments: Settings) -> None:
        """`arguments` are the `locals()` of `__init__`."""
        skipped = ("self", "params", "options", "__class__")
        defaults = {name: value for name, value in arguments.items() if name not in skipped}
        self.__dict__["defaults"] = defaults
        listed = as_list("params", arguments["params"])
        groups = listed if listed and isinstance(listed[0], Mapping) else [{"params": listed}]
        for key in defaults:
            for name in arguments["options"].keys() & self._our_names(key):
                raise UnknownKeyError(
                    f"unknown argument {name!r}; torch's classes take it as {key!r}"
                )
        settings = {**self._fixed, **arguments["options"], **self._translated(defaults)}
        settings["learning_rate"] = settings.pop("lr")
        Optimizer.__init__(self, list(map(self._as_our_group, groups)), **settings)
        self._show_groups(groups)

    def _read_request(self, params: object, given: Settings) -> Request:
        return replace(super()._read_request(params, given), all_live=True)

    def _our_names(self, key: str) -> set[str]:
        """Return what the main class calls one of torch's arguments."""
        names = "learning_rate" if key == "lr" else self._names.get(key, key)
        return {names} if isinstance(names, str) else set(names)

    def _translated(self, given: Mapping[str, object]) -> dict[str, object]:
        """By our names, and checked. Any other key is the user's own, as torch allows."""
        known, ours = {**self._declared().arguments, **MODIFIERS}, dict[str, object]()
        for key, value in given.items():
            names = self._names.get(key, key)
            if isinstance(names, str):
                pairs: Iterable[tuple[str, object]] = [(names, value)] if names in known else []
            elif not isinstance(value, Sequence) or len(value) != 2:
                raise checks.WrongKindError(f"{key} must be two numbers, got {value!r}")
            else:
                pairs = zip(names, value)
            for name, each in pairs:
                check = known[name].check
                each = (check.number if isinstance(check, checks.Range) else check)(key, each)
                if ours.setdefault(name, each) != each:
                    raise ValueError(
                        f"a group gives {name} twice, as {ours[name]!r} and {each!r}; keep one"
                    )
        return ours

    def _settings_of(self, group: Mapping[str, object]) -> dict[str, object]:
        """Translate a group, and refuse the main classes' keywords that would do nothing in it."""
        if "learning_rate" in group:
            raise UnknownKeyError("torch's groups have no 'learning_rate'; its name there is 'lr'")
        for name in filter(group.__contains__, OPTIONS):
            raise UnknownKeyError(f"{name!r} applies to the whole optimizer; pass it there")
        return self._translated(group)

    def _as_our_group(self, group: object) -> object:
        if not isinstance(group, Mapping):
            return group  # Reading it says what is wrong.
        if "order_params" in group:
            raise UnknownKeyError(
                "torch's groups have no 'order_params', which group_no_decay and its like add; "
                "write the groups as for torch, or use a main class such as ms_optim.AdamW"
            )
        if isinstance(group.get("rule"), type):
            raise UnknownKeyError(
                "torch's groups have no 'rule'; use a main class such as ms_optim.AdamW"
            )
        if "params" not in group:
            return group
        params = group["params"]
        listed = [params] if isinstance(params, ms.common.Parameter) else as_list("params", params)
        name = group["name"] if isinstance(group.get("name"), str) else None
        return {"params": listed, "name": name, **self._settings_of(group)}

    def _show_groups(self, added: Sequence[Mapping[str, object]] = ()) -> None:
        """Make `param_groups` and its like say what the next step will use."""
        shown = self.__dict__.setdefault("param_groups", [])
        for given in added:
            shown.append(ParamGroup(partial(self._change, len(shown)), {**self.defaults, **given}))
        rates = self._engine.rates
        for group, ours in zip(shown, self._engine.request.groups):
            now = {**ours.settings, **rates.numbers_of(ours)}
            group.show({"params": list(ours.parameters)})
            for key in group.keys() - {"lr"} | {"initial_lr"} if ours.parameters else ():
                names = self._names.get(key, key)
                if isinstance(names, tuple):
                    group.show({key: tuple(now[name] for name in names)})
                elif names in now and (key in group or now[names] != _UNSET):
                    group.show({key: now[names]})
            if (rate := self._view.held_rate(ours)) is not None:
                group.show({"lr": rate})
            elif not isinstance(
                group["lr"], ms.common.Parameter
            ):  # An empty group's is never read.
                group.show(
                    {"lr": ms.common.Parameter(float(group["lr"]), f"unused_rate_{ours.number}")}
                )
        self.__dict__.update(
            lrs=[group["lr"] for group in shown],
            group_start_id=list(accumulate((len(group["params"]) for group in shown), initial=0)),
        )

    def _change(self, index: int, changes: dict[str, object]) -> None:
        group, ours = self.param_groups[index], self._engine.request.groups[index]
        if "params" in changes and list(map(id, as_list("params", changes["params"]))) != list(
            map(id, ours.parameters)
        ):
            raise ValueError("a group keeps its parameters; add others with add_param_group")
        settings, rates = self._settings_of(changes), self._engine.rates
        numbers = {name: value for name, value in settings.items() if isinstance(value, float)}
        request = self._engine.request.with_settings(
            {**rates.numbers_of(ours), **settings}, ours.number
        )
        # A flag, such as `amsgrad`, chooses other code.
        if any(ours.settings[name] != settings[name] for name in settings.keys() - numbers.keys()):
            self._rebuild(request)
        self._engine.rates.set_numbers(ours, numbers)
        group.show({key: value for key, value in changes.items() if key not in ("lr", "params")})
        if "initial_lr" in changes:
            group.show({"initial_lr": settings["initial_lr"]})
        if "lr" in changes and not ours.parameters:
            group["lr"].set_data(settings["lr"])
        if changes.keys() - {"lr"}:  # A setting may be shown under two names.
            self._show_groups()

    def _change_setting(self, name: str, value: object) -> None:
        raise AttributeError(f"set {name} through param_groups")

    def _refuse_assignment(self, name: str) -> None:
        """As in torch, the settings are in `param_groups`, and attributes are the user's own."""

    def add_param_group(
        self, param_group: Mapping[str, object], *more: Mapping[str, object]
    ) -> None:
        """Add groups of parameters, with settings of their own. Their gradients go last."""
        super().add_param_group(*map(self._as_our_group, (param_group, *more)))  # type: ignore[arg-type]
        self._show_groups([param_group, *more])

    def step(self, gradients: Gradients) -> Tensor:
        """The same as `opt(gradients)`."""
        return self(gradients)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """There is nothing to clear: MindSpore returns new gradients from each backward pass."""

    @property
    def state(self) -> dict[ms.Parameter, dict[str, ms.Parameter]]:
        """Each parameter's state, by name."""
        state: dict[ms.Parameter, dict[str, ms.Parameter]] = {each: {} for each in self.parameters}
        for entry in self._engine.entries:
            if entry.role.is_the_rules:
                view = self._state.views[entry.key].refreshed()
                state[self.parameters[entry.position]][entry.attribute] = view
        return state

    def _prepare_loading(
        self,
        state: object,
        strictness: Strictness,
        network: Collection[str] = (),
        rename: object = None,
    ) -> Loading:
        """Take the saved flags too, as torch does. They need another Engine."""
        earlier, request = self._engine, self._engine.request
        if (torchs := nested(state)) is not None:
            groups = [{**each, **self._translated(each)} for each in torchs["param_groups"]]
            state = {**torchs, "param_groups": groups}
        for number, group in loading.other_flags(self._state, state, rename).items():
            now, given = request.groups[number].settings, self._translated(group)
            taken = {name: given[name] for name in given if isinstance(now[name], (bool, float))}
            request = request.with_settings(taken, number)
        if request is earlier.request:
            engine, prepared = earlier, super()._prepare_loading(state, strictness, network, rename)
        else:  # It is adopted last, so that state which does not fit changes nothing.
            earlier.averaging.refuse("a change to the optimizer")
            engine = build_engine(request, earlier, earlier.check_graph)
            prepared = loading.prepare(Listing(engine), state, strictness, rename, network)

        def finish() -> None:
            with signals_held():
                if engine is not earlier:
                    self._adopt(engine)
                    earlier.retire()
                prepared.finish()
                self._show_groups()
                self.__dict__["_has_loaded"] = True  # A scheduler's state leaves these rates alone.

        return replace(prepared, finish=finish)

    def __setstate__(self, state: tuple) -> None:
        groups = state[-1][0].pop("param_groups")  # As plain dicts.
        super().__setstate__(state)
        self._show_groups(groups)
