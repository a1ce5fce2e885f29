"""The tools of the advisor, by subject."""
