"""The keyword and vector index, and the readers of documents."""
