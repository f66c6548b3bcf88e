"""A Request as data that pickles. Declarations hold functions, so they are found again by class."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields

from mindspore import nn

from ms_optim.language.rule import Settings
from ms_optim.settings.declaration import Declaration
from ms_optim.settings.groups import Group, declaration_for_group
from ms_optim.settings.request import Request


def blank(cls: type) -> object:
    return cls.__new__(cls)  # type: ignore[call-overload]


def _plain(value: Request | Group) -> Settings:
    names = (each.name for each in fields(value) if each.name not in ("declaration", "groups"))
    return {name: getattr(value, name) for name in names}


@dataclass(frozen=True)
class Packed:
    request: Settings
    groups: list[tuple[type | None, Settings]]  # Each after its rule, if that is another.

    @staticmethod
    def of(request: Request) -> Packed:
        own = request.declaration
        groups = [
            (g.rule_class if g.declaration != own else None, _plain(g)) for g in request.groups
        ]
        return Packed(_plain(request), groups)

    def unpacked(self, declaration: Declaration, owners: Sequence[nn.Cell]) -> Request:
        """The parameters of `owners` take the place of their namesakes, which pickle set apart."""
        owned = {each.name: each for owner in owners for each in owner.get_parameters()}
        groups = []
        for rule, given in self.groups:
            parameters = [owned.get(each.name, each) for each in given["parameters"]]
            own = declaration_for_group(rule) if rule else declaration
            groups.append(Group(**{**given, "declaration": own, "parameters": parameters}))
        named = tuple(
            (name, owned.get(each.name, each)) for name, each in self.request["parameters"]
        )
        return Request(
            **{
                **self.request,
                "declaration": declaration,
                "groups": tuple(groups),
                "parameters": named,
            }
        )
