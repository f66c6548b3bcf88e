"""Our classes in mindformers' registry."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import mindspore as ms
from mindspore import nn

from ms_optim.config import registry
from ms_optim.replacing.toolkit_classes import class_to_build
from ms_optim.settings.groups import as_dicts


def register_with_mindformers() -> None:
    """Let the `optimizer` block of a mindformers config name this library's classes.

    `type` is then any of `ms_optim.names()`, and the other keys are those of `ms_optim.create`.
    `type: Muon` becomes ours. `type: AdamW` keeps mindformers' arguments and checkpoint keys, as
    under `install()`. A name with `ms_optim.` before it is always our class.

    Examples:
        ```python
        ms_optim.register_with_mindformers()
        trainer = mindformers.Trainer("finetune.yaml")  # Its optimizer has `type: Lion`.
        ```
    """
    from mindformers.core.optim import AdamW
    from mindformers.tools.register import MindFormerModuleType, MindFormerRegister

    for name in registry.names():
        ours = _class_that_calls(name, _creating(name))
        plain = _in_place_of(AdamW) if name == "AdamW" else ours
        for cls, alias in ((plain, name), (ours, f"ms_optim.{name}")):
            MindFormerRegister.register_cls(cls, MindFormerModuleType.OPTIMIZER, alias)


def _class_that_calls(name: str, build: Callable[..., nn.Cell]) -> type:
    """The registry takes only classes."""
    return type(name, (), {"__new__": lambda cls, **arguments: build(**arguments)})


def _creating(name: str) -> Callable[..., nn.Cell]:
    def build(params: Iterable[object], model: nn.Cell | None = None, **given: object) -> nn.Cell:
        """mindformers' trainer passes the `model` to a class named Muon."""
        if get_filter := getattr(model, "get_muon_filter", None):
            params = _split_for_muon(params, get_filter())
        return registry.create(name, params, **given)

    return build


def _split_for_muon(
    params: Iterable[object], takes_muon: Callable[[ms.Parameter], bool]
) -> list[Mapping[str, object]]:
    """Give AdamW's step to what the model keeps from Muon, such as its embeddings."""
    groups, order = as_dicts(params)
    parts = (
        {**group, **keys, "params": [p for p in group["params"] if takes_muon(p) == is_muons]}
        for group in groups
        for is_muons, keys in ((True, {}), (False, {"use_muon": False}))
    )
    return [*(each for each in parts if each["params"]), {"order_params": order}]


def _in_place_of(adamw: type) -> type:
    """mindformers asks its AdamW for the class to build, which depends on `use_fused`."""

    def actual(use_fused: bool) -> type:
        theirs = adamw.get_actual_adamw_cls(use_fused)  # type: ignore[attr-defined]
        return _class_that_calls(
            "AdamW", lambda **given: class_to_build(theirs, (), given)(**given)
        )

    return type("AdamW", (adamw,), {"get_actual_adamw_cls": staticmethod(actual)})
