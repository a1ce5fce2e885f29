"""Runs on Temporal's workers. The ways in are `Runner(temporal=)` and the commands."""
