"""Embedding tables whose optimizer visits only the rows that a step looked up."""

from ms_optim.sparse.device import DeviceTable
from ms_optim.sparse.divided import DividedTable
from ms_optim.sparse.embedding import Embedding, HostEmbedding, split
from ms_optim.sparse.host import HostTable
from ms_optim.sparse.row_adagrad import RowAdagrad

__all__ = [
    "DeviceTable",
    "DividedTable",
    "Embedding",
    "HostEmbedding",
    "HostTable",
    "RowAdagrad",
    "split",
]
