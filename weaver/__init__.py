"""Order retrieved chunks to match what an LLM engine's prefix cache already holds."""

from weaver.adapters.decorator import weave
from weaver.api import Weaver
from weaver.inputs.items import Chunk
from weaver.planner.plan import Plan
from weaver.planner.stats import Stats

__all__ = ["Chunk", "Plan", "Stats", "Weaver", "weave"]
