"""The language of rules and schedules: symbols that record arithmetic as a graph of nodes."""

from ms_optim.language.functions import RuleFunctions as Functions
from ms_optim.language.rule import Described, Scope, Settings, State, with_settings
from ms_optim.language.symbols import Symbol as X

__all__ = ["Described", "Functions", "Scope", "Settings", "State", "X", "with_settings"]
