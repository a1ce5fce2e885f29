"""Serving OpenAI's Responses API, as the Open Responses specification defines it."""
