"""An HR help desk: a router over a leave agent, a policy agent and a default."""

from rath.examples.hr_desk.desk import HANDBOOK, build_desk, desk_for

__all__ = ["HANDBOOK", "build_desk", "desk_for"]
