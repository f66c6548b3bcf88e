"""An entry of `param_groups`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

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
