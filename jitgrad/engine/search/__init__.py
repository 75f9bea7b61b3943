"""Search: faster schedules than the heuristics', found by timing candidates on the device."""

from jitgrad.engine.search.driver import Outcome, search_function
from jitgrad.engine.search.runner import Runner
from jitgrad.engine.search.task import Revise
from jitgrad.engine.search.trials import Rig

__all__ = ["Outcome", "Revise", "Rig", "Runner", "search_function"]
