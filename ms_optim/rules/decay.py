"""The two ways to decay a weight, and how a modifier finds either in a traced rule."""

from __future__ import annotations

from ms_optim.language import X, nodes
from ms_optim.language.nodes import Level, Node
from ms_optim.language.rule import Scope, everything
from ms_optim.language.symbols import as_number


def decayed(p: X, g: X, s: Scope) -> tuple[X, X]:
    """The weight and the gradient, one of them with the decay in it."""
    if s.decoupled_weight_decay:
        return p * (1 - s.lr * s.weight_decay), g
    return p, g + s.weight_decay * p


def effective_gradient(weight: X, p: X, g: X, s: Scope) -> X:
    """`g + weight_decay * p` if the rule that gave `weight` computed that, and otherwise `g`."""
    decay, results = everything(s).get("weight_decay"), (weight, *everything(s).values())
    if not isinstance(decay, X):
        return g
    computed = set(nodes.walk(result.node for result in results if isinstance(result, X)))
    spellings = (g + decay * p, g + p * decay, decay * p + g, p * decay + g)
    return next((each for each in spellings if each.node in computed), g)


def require_decoupled(keyword: str, weight: X, p: X, g: X, s: Scope) -> None:
    """Refuse a rule that has no weight decay, or that adds it to the gradient."""
    if not isinstance(everything(s).get("weight_decay"), X):
        raise ValueError(f"{keyword} needs an optimizer that has weight_decay")
    if effective_gradient(weight, p, g, s) is not g:
        raise ValueError(
            f"{keyword} needs decoupled weight decay, as AdamW's, but this optimizer adds its "
            "decay to the gradient"
        )


def undecayed(value: X, s: Scope) -> X:
    """`value` with `weight_decay` at 0, except in the norms and comparisons that it rests on."""
    zeroed = {s.weight_decay.node: as_number(0)}
    return X(
        nodes.substitute(
            as_number(value), zeroed, lambda each: each.op != "dot" and not each.is_truth
        )
    )


def is_multiple_of(value: Node, p: X) -> bool:
    """Whether `value` is the weight times a number that is the same for the whole tensor."""
    return (
        value.op == "mul"
        and p.node in value.args
        and min(arg.level for arg in value.args) <= Level.TENSOR
    )


def without_decoupled_decay(step: X, gradient: X, p: X, s: Scope) -> X:
    """`step` with `weight_decay` at 0 where it scales the weight, except within `gradient`."""
    decay = everything(s).get("weight_decay")
    if not isinstance(decay, X):
        return step

    def is_open(found: Node) -> bool:
        return nodes.is_element(found) and found is not gradient.node

    zeroed = {
        found: nodes.substitute(found, {decay.node: as_number(0)}, lambda each: each.op != "dot")
        for found in nodes.walk([step.node], is_open)
        if is_multiple_of(found, p)
    }
    return X(nodes.substitute(step.node, zeroed, is_open))
