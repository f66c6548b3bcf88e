"""The Parameter `embedding_table`, which passes on to its embedding what is done to it."""

from __future__ import annotations

import weakref

import mindspore as ms
import numpy as np
from mindspore import nn

from ms_optim.backends import cuda
from ms_optim.protocols import SparseTable
from ms_optim.sparse.device_mailbox import DeviceMailbox
from ms_optim.state.views import StateView
from ms_optim.stock.frames import cell_taking_a_parameter


class Weights(ms.Parameter, ms.Tensor):
    """A table's weights. They are frozen and thawed with the handle.

    They are among the trainable parameters only while they need a gradient of their own, which
    costs as much as the table: once another layer holds them, or the user has asked for it.
    """

    sparse_table: SparseTable
    sharers: weakref.WeakSet[nn.Cell]  # The other layers that hold them.

    @classmethod
    def make(cls, parameter: ms.Parameter, table: SparseTable, is_dense: bool) -> None:
        """Turn a Parameter into the weights of `table`."""
        parameter.__class__ = cls
        parameter.sparse_table, parameter.sharers = table, weakref.WeakSet()
        parameter.is_dense = is_dense

    @property
    def is_dense(self) -> bool:
        """Whether autodiff gives them a gradient. This is the flag that MindSpore's core reads."""
        return super().requires_grad

    @is_dense.setter
    def is_dense(self, value: bool) -> None:
        ms.common.Parameter.requires_grad.fset(self, value and not self.sparse_table.has_own_rule)

    @property
    def requires_grad(self) -> bool:
        return self.is_dense and self.sparse_table.handle.requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        handle = self.sparse_table.handle
        was_training, handle.requires_grad = handle.requires_grad, value
        if value and was_training:  # There was nothing to thaw.
            self.is_dense = True

    @property
    def name(self) -> str:
        # A Cell tells a Parameter nothing when it takes it, but it does read the name.
        if (sharer := cell_taking_a_parameter(self.sparse_table.handle)) is not None:
            self.sharers.add(sharer)
            self.is_dense = True
        return super().name

    @name.setter
    def name(self, value: str) -> None:
        ms.common.Parameter.name.fset(self, value)


class DeviceWeights(Weights):
    """Reading them waits for a GPU, and so can raise what the last steps found."""

    mailbox: DeviceMailbox | None = None

    def asnumpy(self) -> np.ndarray:
        weights = ms.Tensor.asnumpy(self)
        if self.mailbox is not None:
            cuda.synchronize()
            self.mailbox.raise_fault()
        return weights


class HostWeights(Weights, StateView):
    """Shows a host table's weights."""
