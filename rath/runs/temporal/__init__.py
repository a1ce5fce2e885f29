"""Executing runs on Temporal workers, for `Runner(temporal=)` and the `rath` command."""
