"""The record of a run: step keys, entries, matching them on a resume, and what they show."""
