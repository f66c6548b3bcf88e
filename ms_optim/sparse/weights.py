"""The Parameter `embedding_table`, which passes on to its embedding what is done to it."""

from __future__ import annotations

import weakref

import mindspore as ms
import numpy as np
from mindspore import nn

from ms_optim.backends import cuda
from ms_optim.checkpoints.row_shares import RowShare
from ms_optim.engine.ranks.job import RankError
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


class ShareView(StateView):
    """Shows a rank's rows of a divided table. They are no checkpoint, so it refuses to be one.

    `save_shards` and `load_shards` use its `row_share`.
    """

    row_share: RowShare

    def _require_whole(self) -> None:
        if (ranks := self.row_share.ids.step) > 1:
            raise RankError(
                f"{self.name!r} is divided among {ranks} ranks, so one rank cannot read, save or "
                "load it; on every rank, call ms_optim.save_shards() or ms_optim.load_shards()"
            )

    def asnumpy(self) -> np.ndarray:
        self._require_whole()
        return super().asnumpy()

    def assign_value(self, value: ms.Tensor) -> StateView:
        self._require_whole()
        return super().assign_value(value)

    def offload_file_path(self) -> str:
        """Saving a Cell asks this of `data`, and then copies it past any method of ours."""
        self._require_whole()
        return ""


class DividedWeights(Weights, ShareView):
    """Shows a rank's rows of a divided table's weights."""
