"""Serving OpenAI's Chat Completions API."""
