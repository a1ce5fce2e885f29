"""Private utilities that every package shares: JSON, text, event loops and threads."""
