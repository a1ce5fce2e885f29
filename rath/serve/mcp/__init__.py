"""Serving the Model Context Protocol, with each workflow as a tool."""
