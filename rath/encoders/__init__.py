"""Text as vectors: in process, or from a provider's embeddings endpoint."""
