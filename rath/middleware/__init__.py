"""The features that rath itself builds as middleware, one to a file."""
