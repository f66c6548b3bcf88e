"""Knowledge-graph embeddings: `ms-optim kge` from Python. The modules in here are private."""

from ms_optim.kge.api import evaluate, load, train
from ms_optim.kge.ranking.embeddings import Embeddings, Pair, Triple

__all__ = ["Embeddings", "Pair", "Triple", "evaluate", "load", "train"]
