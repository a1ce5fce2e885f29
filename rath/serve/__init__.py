"""Serving workflows over OpenAI's two APIs, AG-UI and MCP. It needs the `serve` extra."""

from rath._base.extras import needs_extra

with needs_extra("serve", "The server"):
    from rath.serve.access import Caller
    from rath.serve.agui.routes import ag_ui
    from rath.serve.app import create_app

__all__ = ["Caller", "ag_ui", "create_app"]
