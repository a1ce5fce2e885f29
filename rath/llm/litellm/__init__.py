"""The backend for every vendor that litellm serves. Importing `client` takes seconds."""
