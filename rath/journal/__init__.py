"""The record of a run's steps: their keys and entries, replaying them, and the trace."""
