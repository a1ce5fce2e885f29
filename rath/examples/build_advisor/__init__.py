"""A build advisor for Path of Exile 2: one agent, whose tools read a build on demand."""

from rath.examples.build_advisor.agent import Deps, advisor

__all__ = ["Deps", "advisor"]
