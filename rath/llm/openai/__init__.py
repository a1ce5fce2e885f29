"""The backend for OpenAI's two wire formats. Importing `sdk` or a client imports openai."""
