"""Providers, messages, and one client for each wire format."""

from rath.llm.encoder import Encoder
from rath.llm.messages import (
    ChatClient,
    RathLLMChatRequest,
    RathLLMChatResponse,
    RathLLMChoice,
    RathLLMMessage,
    ToolSpec,
)
from rath.llm.parts import (
    Artifact,
    Citation,
    File,
    Image,
    Opaque,
    Reasoning,
    Text,
    ToolCall,
    ToolOutput,
)
from rath.llm.provider import Provider
from rath.llm.usage import Price, Usage

__all__ = [
    "Artifact",
    "ChatClient",
    "Citation",
    "Encoder",
    "File",
    "Image",
    "Opaque",
    "Price",
    "Provider",
    "RathLLMChatRequest",
    "RathLLMChatResponse",
    "RathLLMChoice",
    "RathLLMMessage",
    "Reasoning",
    "Text",
    "ToolCall",
    "ToolOutput",
    "ToolSpec",
    "Usage",
]
