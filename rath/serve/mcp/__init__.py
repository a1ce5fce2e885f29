"""The Model Context Protocol, served: each workflow is a tool."""
