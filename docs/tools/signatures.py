"""The arguments of a class or function: their types and defaults, as they are at run time."""

import inspect
import re
import types
import typing

import ms_optim
from ms_optim.arguments import Params, Range, Scheduled
from ms_optim.settings.options import Options

EMPTY = inspect.Parameter.empty


def type_text(annotation):
    """With aliases spelled out, and the range that a check allows."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation == Params:
        return "list[Parameter] | list[dict]"
    if origin is typing.Annotated:
        check = next((each for each in parts[1:] if isinstance(each, Range)), None)
        return type_text(parts[0]) + (f" in {check}" if check else "")
    if origin in (typing.Union, types.UnionType):
        scheduled = typing.get_args(Scheduled)
        if all(each in parts for each in scheduled):
            others = [type_text(each) for each in parts if each not in scheduled]
            return " | ".join(["Scheduled", *others])
        return " | ".join(map(type_text, parts))
    if origin is typing.Literal:
        return " | ".join(map(repr, parts))
    if annotation is type(None):
        return "None"
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"\b(\w+\.)+(?=\w)", "", text).replace("OptionsButLossScale", "Options")


def signature_of(value):
    """Without `self`. Errors and protocols, which have no constructor, take nothing."""
    function = value.__init__ if inspect.isclass(value) else value
    if not inspect.isfunction(function) or function.__module__ == "typing":
        return inspect.Signature()
    if value is ms_optim.Optimizer:
        return inspect.Signature(_options())
    signature = inspect.signature(function)
    listed = [each for each in signature.parameters.values() if each.name != "self"]
    return signature.replace(parameters=listed)


def _options():
    hints = typing.get_type_hints(Options, include_extras=True)
    for name in hints:
        default = typing.get_args(hints[name])[-1]
        yield inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hints[name]
        )
