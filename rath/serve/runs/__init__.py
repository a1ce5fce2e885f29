"""Durable runs, served under /runs."""
