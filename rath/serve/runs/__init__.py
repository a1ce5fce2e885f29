"""Serving durable runs under /runs."""
