"""OpenAI's Responses API, served as the Open Responses specification has it."""
