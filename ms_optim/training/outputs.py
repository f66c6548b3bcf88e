"""Finds the loss in what a network returns, from Python or in a graph."""

from __future__ import annotations

import mindspore as ms
from mindspore import ops


def loss_in(outputs: object, has_named_inputs: bool) -> ms.Tensor:
    """Return the field or key `loss`, or else the outputs' first or only Tensor."""
    # A graph builds other objects in Python, where their type is unknown and the gradient stops.
    if not ops.isconstant(isinstance(outputs, dict)):
        raise TypeError(
            "the network returns an object that a graph cannot differentiate through; return a "
            "Tensor, a tuple or a dict (return_dict=False in a Hugging Face-style model), "
            "or use PYNATIVE_MODE"
        )
    if isinstance(outputs, dict):
        loss = outputs.get("loss")
    elif hasattr(outputs, "loss"):
        loss = outputs.loss
    else:
        loss = outputs[0] if isinstance(outputs, (tuple, list)) and outputs else outputs
        # Without labels, such a model's tuple starts with the logits, whose sum would be trained.
        if has_named_inputs and isinstance(loss, ms.Tensor) and loss.ndim > 1:
            raise ValueError(
                "the network returned no loss: its first output has several axes, as logits do; "
                "pass labels, or return the loss under the key 'loss'"
            )
    if not isinstance(loss, ms.Tensor):
        raise ValueError(
            "the network returned no loss: that is a Tensor, alone, first in a tuple, or in a "
            "field or key named 'loss'; a Hugging Face-style model has one only if you pass labels"
        )
    return loss
