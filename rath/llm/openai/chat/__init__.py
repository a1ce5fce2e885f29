"""Chat Completions, which is also the format that litellm takes."""
