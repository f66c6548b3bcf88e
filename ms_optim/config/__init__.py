"""Optimizers and schedules from text."""

from ms_optim.config.object_detection import (
    learning_rate_from_pipeline,
    learning_rate_from_text,
    optimizer_from_pipeline,
)
from ms_optim.config.recipe_files import read_recipe

__all__ = [
    "learning_rate_from_pipeline",
    "learning_rate_from_text",
    "optimizer_from_pipeline",
    "read_recipe",
]
