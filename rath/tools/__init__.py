"""Functions as tools, file search, hosted tools, and MCP."""

from rath.tools.collect import Dispatcher, Toolset
from rath.tools.context import Context
from rath.tools.hosted import HostedTool, WebSearch
from rath.tools.mcp import MCP
from rath.tools.result import Handoff, ToolResult
from rath.tools.search import FileSearch
from rath.tools.search_upload import Upload
from rath.tools.tool import FunctionTool, Tool, ToolOptions, tool

__all__ = [
    "MCP",
    "Context",
    "Dispatcher",
    "FileSearch",
    "FunctionTool",
    "Handoff",
    "HostedTool",
    "Tool",
    "ToolOptions",
    "ToolResult",
    "Toolset",
    "Upload",
    "WebSearch",
    "tool",
]
