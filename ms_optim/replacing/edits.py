"""Tells whether a toolkit's class is the one that was tested, on disk and in memory.

It needs only the standard library. `python edits.py FILE ...` prints the digest of a class's files.
"""

from __future__ import annotations

import ast
import hashlib
import inspect
import sys
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType

_TRUSTED = ("mindspore", "ms_optim")  # Their decorators wrap the toolkits' functions.


def digest(sources: Sequence[str]) -> str:
    """Hash the code in some files, without their layout, comments and docstrings."""
    trees = [_plain(ast.parse(each)) for each in sources]
    return hashlib.sha256(ascii(trees).encode()).hexdigest()[:16]


def _plain(node: object) -> object:
    """A syntax tree as lists. Unlike `ast.dump`, it leaves out what a later Python adds empty."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):  # Python 3.12 adds empty parts.
        return [_plain(each) for each in node.values if getattr(each, "value", None) != ""]
    if isinstance(node, ast.AST):
        fields = ((name, _plain(value)) for name, value in ast.iter_fields(node))
        return [type(node).__name__, *(each for each in fields if each[1] not in (None, []))]
    if isinstance(node, list):
        return [_plain(each) for each in node if not _does_nothing(each)]
    return node


def _does_nothing(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def difference(cls: type, tested: str) -> str | None:
    """Say how a class, its bases and their modules differ from those with the digest `tested`."""
    classes = [each for each in cls.__mro__[:-1] if not _is_trusted(each.__module__)]
    try:
        modules = list(dict.fromkeys(sys.modules[each.__module__] for each in classes))
        sources = [_read(inspect.getsourcefile(each) or "") for each in modules]
        found = digest(sources)
    except (KeyError, OSError, SyntaxError, TypeError, UnicodeError):
        return "its source cannot be read"
    if found != tested:
        return "its code is edited, or of a version that ms_optim was not tested with"
    changed = _changed_since_import(cls, dict(zip(modules, sources)))
    return next((f"{name} was changed after its import" for name in changed), None)


def _is_trusted(module: str) -> bool:
    return module.partition(".")[0] in _TRUSTED or module.startswith("pybind11")


def _read(path: str) -> str:
    with tokenize.open(path) as file:
        return file.read()


def _changed_since_import(cls: type, sources: Mapping[ModuleType, str]) -> Iterator[str]:
    """Yield the names that hold other functions than those which the sources define."""
    compiled = (compile(each, "", "exec", dont_inherit=True) for each in sources.values())
    defined = {code for each in compiled for code in _codes(each)}

    def is_foreign(value: object) -> bool:
        own = (each for each in functions_in(value) if each.__code__ not in defined)
        return not all(_is_trusted(each.__globals__.get("__name__", "")) for each in own)

    def in_namespace(owner: type | ModuleType, body: list[ast.stmt]) -> Iterator[str]:
        names = vars(owner)
        imported = {
            node.asname or node.name
            for statement in body
            for node in ast.walk(statement)
            if isinstance(node, ast.alias)
        }
        for name, value in list(names.items()):
            if (name not in imported or _is_multitype(value)) and is_foreign(value):
                yield f"{owner.__name__}.{name}"
        for node in body:
            if isinstance(node, ast.FunctionDef):
                codes = {each.__code__ for each in functions_in(names.get(node.name))} & defined
                if not any(each.co_name == node.name for each in codes):
                    yield f"{owner.__name__}.{node.name}"
            elif isinstance(node, ast.ClassDef) and names.get(node.name) in cls.__mro__:
                yield from in_namespace(names[node.name], node.body)

    for module, source in sources.items():
        yield from in_namespace(module, ast.parse(source).body)
    for base in cls.__mro__:
        home = sys.modules.get(base.__module__)
        if base.__name__ == "Optimizer":  # MindSpore's, whose methods the step calls.
            yield from in_namespace(base, [])
        elif home in sources and getattr(home, base.__name__, None) is not base:
            yield f"{base.__module__}.{base.__name__}"


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _codes(each)


def functions_in(value: object, outer: tuple[object, ...] = ()) -> Iterator[FunctionType]:
    """Yield the Python functions that calling `value` runs, from the outermost decorator in."""
    inner: list[object] = []
    if isinstance(value, FunctionType):
        yield value
        inner = [each.cell_contents for each in value.__closure__ or () if _is_filled(each)]
    elif isinstance(value, property):
        inner = [value.fget, value.fset]
    elif isinstance(value, (staticmethod, classmethod)) or inspect.ismethod(value):
        inner = [value.__func__]
    elif _is_multitype(value):
        inner = [vars(value).get("default_func"), *(each for _, each in vars(value)["entries"])]
    elif callable(value) and not isinstance(value, type):  # Such as a partial or a mock.
        inner = [getattr(value, "func", None), inspect.getattr_static(value, "__call__", None)]
    for each in inner:
        if not any(each is seen for seen in outer):
            yield from functions_in(each, (*outer, value))


def _is_multitype(value: object) -> bool:
    return type(value).__name__ == "MultitypeFuncGraph"


def _is_filled(cell: object) -> bool:
    return cell != type(cell)()


if __name__ == "__main__":
    print(digest([_read(path) for path in sys.argv[1:]]))
