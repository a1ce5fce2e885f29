"""OpenAI's Chat Completions, served."""
