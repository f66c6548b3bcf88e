"""Typesets the Python of a docstring's equations as MathML, which needs no script to render."""

import ast
import html
import re
import unicodedata

_GREEK = {
    **{name: name for name in ("alpha", "beta", "epsilon", "eta", "mu", "rho")},
    "eps": "epsilon",
    "lambd": "lamda",
}
_MINUS = "\N{MINUS SIGN}"
_OPERATORS = {
    ast.Add: "+",
    ast.Sub: _MINUS,
    ast.Mult: "\N{DOT OPERATOR}",
    ast.MatMult: "\N{INVISIBLE TIMES}",
}
_COMPARISONS = {ast.Eq: "=", ast.Lt: "&lt;", ast.Gt: "&gt;"}
_FENCES = {"abs": "|", "norm": "\N{DOUBLE VERTICAL LINE}"}


# An indented block after a blank line, which starts with an assignment.
EQUATIONS = re.compile(r"(?<=\n\n)    \w+ = .*(?:\n    .*)*")


def equations_in(docstring):
    """Return a docstring's equations: lines of Python, each with the comment after it."""
    found = EQUATIONS.search(docstring)
    lines = found[0].splitlines() if found else []
    return [(code.strip(), note) for code, _, note in (x.partition("  # ") for x in lines)]


def table(equations):
    """A row for each `(assignment, note)`, aligned at the equals signs."""
    rows = []
    for code, note in equations:
        [assignment] = ast.parse(code).body
        left, right = _math(_row(assignment.targets[0])), _math(_mo("=") + _row(assignment.value))
        remark = f"<small>({html.escape(note)})</small>" if note else ""
        rows.append(f"<div>{left}</div><div>{right}{remark}</div>")
    return f'<div class="equations">{"".join(rows)}</div>'


def _math(content):
    return f'<math displaystyle="true">{content}</math>'


def _tag(name, *parts):
    return f"<{name}>{''.join(parts)}</{name}>"


def _mo(symbol):
    return _tag("mo", symbol)


def _fenced(content, left="(", right=")"):
    return _tag("mrow", _mo(left), content, _mo(right))


def _name(name):
    """`beta1` and `mu_next` get subscripts, and `weight_decay` stays a word."""
    base, index = re.fullmatch(r"(.*?)(\d|_next|_k)?", name).groups()
    if base in _GREEK:
        base = unicodedata.lookup(f"GREEK SMALL LETTER {_GREEK[base].upper()}")
    if index is None or len(base) > 1:
        return _tag("mi", name if index else base)
    return _tag("msub", _tag("mi", base), _tag("mn" if index.isdigit() else "mi", index.strip("_")))


def _factor(node):
    is_sum = isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Add, ast.Sub))
    return _fenced(_row(node)) if is_sum else _row(node)


def _power(base, exponent):
    return _tag(
        "msup", _fenced(_row(base)) if isinstance(base, ast.BinOp) else _row(base), exponent
    )


def _cases(node):
    rows = []
    while isinstance(node, ast.IfExp):
        rows.append((node.body, _tag("mtext", "if&nbsp;") + _row(node.test)))
        node = node.orelse
    rows.append((node, _tag("mtext", "otherwise")))
    cells = (_tag("mtr", _tag("mtd", _row(value)), _tag("mtd", when)) for value, when in rows)
    return _mo("{") + f'<mtable displaystyle="true">{"".join(cells)}</mtable>'


def _row(node):
    return _tag("mrow", _content(node))


def _content(node):
    match node:
        case ast.Name(name):
            return _name(name)
        case ast.Constant(value):
            return _tag("mn", f"{value:g}")
        case ast.Attribute(value, "T"):
            return _power(value, _tag("mi", "\N{DOWN TACK}"))
        case ast.Subscript(value, index):
            return _tag("msub", _row(value), _row(index))
        case ast.UnaryOp(ast.USub(), value):
            return _mo(_MINUS) + _factor(value)
        case ast.BinOp(left, ast.Pow(), right) | ast.Call(ast.Name("matrix_power"), [left, right]):
            return _power(left, _row(right))
        case ast.BinOp(ast.BinOp(before, ast.Mult() as times, last), ast.Div(), right):
            fraction = _tag("mfrac", _row(last), _row(right))
            return _factor(before) + _mo(_OPERATORS[type(times)]) + fraction
        case ast.BinOp(left, ast.Div(), right):
            return _tag("mfrac", _row(left), _row(right))
        case ast.BinOp(left, ast.Add() | ast.Sub() as operator, right):
            return _row(left) + _mo(_OPERATORS[type(operator)]) + _factor(right)
        case ast.BinOp(left, operator, right):
            return _factor(left) + _mo(_OPERATORS[type(operator)]) + _factor(right)
        case ast.Compare(left, [operator], [right]):
            return _row(left) + _mo(_COMPARISONS[type(operator)]) + _row(right)
        case ast.IfExp():
            return _cases(node)
        case ast.Call(ast.Name("sqrt"), [value]):
            return _tag("msqrt", _row(value))
        case ast.Call(ast.Name(name), [value]) if name in _FENCES:
            return _fenced(_row(value), _FENCES[name], _FENCES[name])
        case ast.Call(ast.Name(name), values):
            return _tag("mi", name) + _fenced(_mo(",").join(map(_row, values)))
    raise ValueError(f"cannot typeset {ast.unparse(node)!r}; add its form to {__file__}")
