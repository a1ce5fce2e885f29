"""Loopback servers in the formats of Bedrock, Ollama, OpenRouter and Cohere.

They are used like those in `vendor_servers`.
"""

import base64
import json
import struct
import zlib

from rath.llm import Reasoning, ToolCall
from tests.support.chat_server import Raw, as_json, chunk, events, is_legal
from tests.support.vendor_servers import AnthropicServer, VendorServer, _ChatLike, halves, need

AWS = {"aws_access_key_id": "made-up-id", "aws_secret_access_key": "made-up-secret"}


def frame(name, payload):
    """One message of AWS's binary event stream."""
    kind = "exception" if name.endswith("Exception") else "event"
    head = b"".join(
        bytes([len(key)]) + key.encode() + b"\7" + struct.pack(">H", len(text)) + text.encode()
        for key, text in {f":{kind}-type": name, ":message-type": kind}.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(head) + len(body), len(head))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + head + body
    return message + struct.pack(">I", zlib.crc32(message))


class BedrockServer(VendorServer):
    """ConverseStream, for Claude."""

    model, root = "bedrock/us.anthropic.claude-sonnet-4-6", ""
    path = r"/model/[^/]+/converse-stream"

    def provider(self, model=None, **settings):
        extra = AWS | {"aws_region_name": "us-east-1"} | settings.pop("extra", {})
        return super().provider(model, **settings | {"extra": extra, "api_key": None})

    def error(self, status, message, headers=None):
        return as_json({"message": message}, status, headers)

    def check(self, body):
        need(self.headers[-1]["authorization"].startswith("AWS4-HMAC-SHA256"), "It is not signed.")
        limit = body.get("inferenceConfig", {}).get("maxTokens")
        need(limit, "With no maxTokens, Claude would stop at 4,096 tokens.")
        thinking = body.get("additionalModelRequestFields", {}).get("thinking", {})
        need(thinking.get("budget_tokens", 0) < limit, "max_tokens must be above the budget.")
        roles = [message["role"] for message in body["messages"]]
        need(roles == ["user", "assistant"] * (len(roles) // 2) + ["user"], "Roles must alternate.")
        for block in (block for message in body["messages"] for block in message["content"]):
            if call := block.get("toolUse"):
                need(body.get("toolConfig"), "toolConfig must be defined for toolUse blocks.")
                need(is_legal(call["name"]) and is_legal(call["toolUseId"]), "A bad name or id")
            if thought := block.get("reasoningContent", {}).get("reasoningText"):
                need(thought["signature"] == self.sign(thought["text"]), "Invalid `signature`")

    def stream(self, *items, finish=None, cut=None, failure=None):
        sent = [("messageStart", {"role": "assistant"})]
        for index, item in enumerate(items):
            place = {"contentBlockIndex": index}
            if isinstance(item, ToolCall):
                start = {"toolUse": {"toolUseId": item.id, "name": item.name}}
                sent.append(("contentBlockStart", place | {"start": start}))
                deltas = [{"toolUse": {"input": half}} for half in halves(item.arguments)]
            elif isinstance(item, Reasoning):
                deltas = [{"reasoningContent": {"text": half}} for half in halves(item.text)]
                deltas.append({"reasoningContent": {"signature": self.sign(item.text)}})
            else:
                deltas = [{"text": half} for half in halves(item)]
            sent += [("contentBlockDelta", place | {"delta": delta}) for delta in deltas]
            sent.append(("contentBlockStop", place))
        if failure:
            sent.append(("serviceUnavailableException", {"message": failure}))
        elif not cut:
            called = any(isinstance(item, ToolCall) for item in items)
            sent.append(
                ("messageStop", {"stopReason": finish or ("tool_use" if called else "end_turn")})
            )
            sent.append(("metadata", {"usage": {"inputTokens": 10, "outputTokens": 5}}))
        kind = "application/vnd.amazon.eventstream"
        return Raw([frame(*event) for event in sent], cut or "end", content_type=kind)


class InvokeServer(BedrockServer):
    """InvokeModelWithResponseStream. Llama's events are a format that rath leaves to litellm."""

    model = "bedrock/invoke/meta.llama3-70b-instruct-v1:0"
    path = r"/model/[^/]+/invoke-with-response-stream"

    def check(self, body):
        pass

    def stream(self, text, finish="stop", cut=None):
        sent = [{"generation": half, "stop_reason": None} for half in halves(text)]
        sent += [] if cut else [{"generation": "", "stop_reason": finish}]
        if "messages" in self.requests[-1]:
            claude = AnthropicServer()
            claude.requests = self.requests
            sent = [json.loads(e.partition(b"data:")[2]) for e in claude.stream(text).body]
        wrapped = [{"bytes": base64.b64encode(json.dumps(e).encode()).decode()} for e in sent]
        kind = "application/vnd.amazon.eventstream"
        return Raw([frame("chunk", event) for event in wrapped], cut or "end", content_type=kind)


class OllamaServer(VendorServer):
    """`/api/chat`. Set OLLAMA_API_BASE to its `url`, since litellm may look a model up there."""

    model, root, path = "ollama/qwen3", "", "/api/chat"

    def _answer(self, handler, body):
        if handler.path.endswith("/api/show"):
            return as_json(
                {"template": "{{ .Tools }}", "capabilities": ["tools"], "model_info": {}}
            )
        return super()._answer(handler, body)

    def error(self, status, message, headers=None):
        return as_json({"error": message}, status, headers)

    def check(self, body):
        need(not (body.get("format") and body.get("tools")), "JSON is forced on every answer.")

    def stream(self, *items, finish="stop", cut=None, failure=None):
        messages = []
        for item in items:
            if isinstance(item, ToolCall):
                function = {"name": item.name, "arguments": json.loads(item.arguments)}
                messages.append({"content": "", "tool_calls": [{"function": function}]})
            elif isinstance(item, Reasoning):
                messages.append({"content": "", "thinking": item.text})
            else:
                messages += [{"content": half} for half in halves(item)]
        lines = [{"model": "served", "message": message, "done": False} for message in messages]
        if failure:
            lines.append({"error": failure})
        elif not cut:
            counts = {"prompt_eval_count": 10, "eval_count": 5}
            lines.append({"model": "served", "done": True, "done_reason": finish, **counts})
        pieces = [f"{json.dumps(line)}\n".encode() for line in lines]
        return Raw(pieces, cut or "end", content_type="application/x-ndjson")


class OpenRouterServer(_ChatLike):
    """It wants the `reasoning_details` of a turn with calls back, and wraps its vendor's errors."""

    model = "openrouter/anthropic/claude-sonnet-5"

    def error(self, status, message, headers=None):
        cause = {"raw": json.dumps({"error": {"message": message}}), "provider_name": "Anthropic"}
        error = {"message": "Provider returned error", "code": status, "metadata": cause}
        return as_json({"error": error}, status, headers)

    def thought(self, text):
        detail = {"type": "reasoning.text", "text": text, "index": 0}
        return chunk(reasoning=text, reasoning_details=[detail])


class CohereServer(VendorServer):
    """Cohere's `/v2/chat`, which litellm asks over a connection of its own."""

    model, root, path = "cohere_chat/command-a-03-2025", "/v2/chat", "/v2/chat"

    def check(self, body):
        pass

    def stream(self, text, finish="COMPLETE"):
        if self.requests[-1].get("stream"):  # It is cut, which litellm's stream would hide.
            delta = {"message": {"content": {"text": text[:1]}}}
            return events(json.dumps({"type": "content-delta", "delta": delta}).encode() + b"\n")
        message = {"role": "assistant", "content": [{"type": "text", "text": text}]}
        usage = {"tokens": {"input_tokens": 10, "output_tokens": 5}}
        return as_json({"id": "r", "finish_reason": finish, "message": message, "usage": usage})
