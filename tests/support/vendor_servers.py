"""Loopback servers in the formats of Anthropic, Gemini, Mistral and DeepSeek.

They are used like `ChatServer`, and refuse what the vendors are known to refuse:

with AnthropicServer([Reasoning("Hm."), ToolCall("toolu_1", "add", "{}")], "Done.") as server:
    agent.run("Hi", provider=server.provider())
"""

import base64
import hashlib
import json
import re

import attrs

from rath.llm import Provider, Reasoning, ToolCall
from tests.support import chat_server
from tests.support.chat_server import DONE, ChatServer, Raw, as_json, chunk, events, is_legal, usage

SKIP_SIGNATURE = base64.b64encode(b"skip_thought_signature_validator").decode()


class Refused(Exception):
    pass


def need(condition, message):
    if not condition:
        raise Refused(message)


@attrs.frozen
class Found:
    """A hosted web search that finds this page, and the text that cites it."""

    url: str
    title: str
    text: str


def halves(text):
    return [half for half in (text[: len(text) // 2], text[len(text) // 2 :]) if half]


class VendorServer(ChatServer):
    """A reply may also hold `Reasoning`. `refusals` lists why requests were refused."""

    def __init__(self, *replies):
        super().__init__(*replies, strict=False)
        self.refusals = []

    def __enter__(self):
        super().__enter__()
        self.url = self.url.removesuffix("/v1") + self.root
        return self

    def provider(self, model=None, **settings):
        return Provider(model or self.model, base_url=self.url, **{"api_key": "key"} | settings)

    def sign(self, text):
        """A signature that only this server accepts."""
        return base64.b64encode(hashlib.sha512(f"{self.url}{text}".encode()).digest()).decode()

    def _answer(self, handler, body):
        with self._lock:
            self.requests.append(body)
            self.headers.append({name.lower(): value for name, value in handler.headers.items()})
            self.paths.append(handler.path)
            try:
                need(re.fullmatch(self.path, handler.path), f"No such path: {handler.path}")
                self.check(body)
                need(self.replies, "The test server has no reply left.")
            except Refused as refusal:
                self.refusals.append(str(refusal))
                return self.error(400, str(refusal))
            stays = len(self.replies) == 1 and callable(self.replies[0])
            reply = self.replies[0] if stays else self.replies.pop(0)
        reply = reply(body) if callable(reply) else reply
        if isinstance(reply, Raw):
            return reply
        return self.stream(*(reply if isinstance(reply, list | tuple) else [reply]))

    def error(self, status, message, headers=None):
        return chat_server.error(status, message, headers=headers)


class AnthropicServer(VendorServer):
    """The Messages API. `Reasoning("[redacted]")` is sent as a redacted block.

    Attributes:
        binds: Whether a thinking block is valid only after the prefix that it was written for.
        caches: Whether to count tokens, and cache as Anthropic's guide to prompt caching says.
    """

    binds = caches = False

    model, root, path = "anthropic/claude-sonnet-4-5", "", r"/v1/messages(\?.*)?"
    fields = frozenset(
        {"model", "messages", "system", "max_tokens", "stream", "tools", "tool_choice"}
    )
    fields |= {"thinking", "temperature", "top_p", "top_k", "stop_sequences", "metadata"}
    fields |= {"output_config", "output_format", "cache_control"}

    def __init__(self, *replies):
        super().__init__(*replies)
        self._cache, self._bound, self._orders, self._paused = set(), {}, {}, False

    def _prefix(self, body, turns):
        """The blocks of the tools, the system prompt and so many turns, in the cache's order."""
        contents = [body.get("system", []), *(m["content"] for m in body["messages"][:turns])]
        blocks = [[{"type": "text", "text": c}] if isinstance(c, str) else c for c in contents]
        return [*body.get("tools", ()), *(block for some in blocks for block in some)]

    def _counts(self, body):
        """A breakpoint writes its prefix, and reads the longest one within 20 blocks before it."""
        blocks = self._prefix(body, None)
        texts = [_unmarked(block) for block in blocks]
        marks = [at + 1 for at, block in enumerate(blocks) if "cache_control" in block]
        marks += [len(blocks)] if "cache_control" in body else []
        need(len(marks) <= 4, "A maximum of 4 blocks with cache_control may be provided.")

        def tokens(end):
            return sum(map(len, texts[:end])) // 4

        seen = [end for mark in marks for end in range(max(mark - 19, 1), mark + 1)]
        read = max((tokens(end) for end in seen if tuple(texts[:end]) in self._cache), default=0)
        marks = [mark for mark in marks if tokens(mark) >= 1024]
        self._cache |= {tuple(texts[:mark]) for mark in marks}
        cached = max([read, *map(tokens, marks)])
        return {
            "input_tokens": tokens(None) - cached,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": cached - read,
        }

    def check_thinking(self, body, at, blocks):
        for block in blocks:
            if (signature := block.get("signature")) in self._orders:
                kinds = [one["type"] for one in blocks]
                need(kinds == self._orders[signature], "`thinking` blocks cannot be modified.")
                prefix = [*map(_unmarked, self._prefix(body, at))]
                stale = self.binds and prefix != self._bound[signature]
                need(not stale, "Invalid `signature`: it is bound to a different conversation.")

    def error(self, status, message, headers=None):
        kind = "invalid_request_error" if status == 400 else "api_error"
        body = {"type": "error", "error": {"type": kind, "message": message}}
        return as_json(body, status, headers)

    def check(self, body):
        need(body.keys() <= self.fields, f"Extra inputs: {body.keys() - self.fields}")
        need("max_tokens" in body, "max_tokens: Field required")
        need(self.headers[-1].get("x-api-key"), "x-api-key header is required")
        messages, seen, waiting, turn = body["messages"], set(), set(), []
        paused, self._paused = self._paused, False
        need(paused or messages[-1]["role"] == "user", "It must end with a user message.")
        for tool in body.get("tools", ()):
            dated = re.fullmatch(r"custom|\w+_\d{8}", tool.get("type", "custom"))
            need(dated and is_legal(tool["name"]), "tools: an unknown type, or a bad name")
        for at, message in enumerate(messages):
            blocks = message["content"]
            need(message["role"] in ("user", "assistant") and blocks, "An empty or odd message")
            blocks = [{"type": "text", "text": blocks}] if isinstance(blocks, str) else blocks
            results = [b.get("tool_use_id") for b in blocks[: len(waiting)]]
            need(set(results) == waiting, "tool_use ids without tool_result blocks right after")
            count = sum(block["type"] == "tool_result" for block in blocks)
            need(count == len(waiting), "unexpected tool_use_id in tool_result blocks")
            if message["role"] == "assistant":
                turn.append(blocks)
            elif not waiting:
                turn = []
            waiting = {block["id"] for block in blocks if block["type"] == "tool_use"}
            self.check_thinking(body, at, blocks)
            for block in blocks:
                self.check_block(block, seen, body)
        if body.get("thinking", {}).get("type") == "enabled":
            forced = body.get("tool_choice", {}).get("type") in ("any", "tool")
            need(not forced, "Thinking may not be enabled when tool_choice forces tool use.")
            need(body["max_tokens"] > body["thinking"]["budget_tokens"], "max_tokens is too low")
            need(not turn or "thinking" in turn[0][0]["type"], "Expected `thinking` first.")

    def check_block(self, block, seen, body):
        kind = block["type"]
        if kind == "text":
            need(block["text"].strip(), "text content blocks must contain non-whitespace text")
        elif kind == "tool_use":
            need(body.get("tools"), "Requests with tool_use blocks must define tools.")
            need(re.fullmatch("[a-zA-Z0-9_-]+", block["id"]), "tool_use.id: bad pattern")
            need(is_legal(block["name"]), "tool_use.name: bad pattern")
            need(block["id"] not in seen, "tool_use ids must be unique")
            need(isinstance(block["input"], dict), "tool_use.input: not a dictionary")
            seen.add(block["id"])
        elif kind == "thinking":
            need(block.keys() == {"type", "thinking", "signature"}, "Extra inputs in a block")
            good = block["signature"] == self.sign(block["thinking"])
            need(good, "Invalid `signature` in `thinking` block")
        elif kind == "redacted_thinking":
            good = block == {"type": kind, "data": self.sign("redacted")}
            need(good, "Invalid `data` in `redacted_thinking` block")
        elif kind in ("image", "document"):
            known = "image/(png|jpeg|gif|webp)" if kind == "image" else "application/pdf"
            source = block["source"]
            need(source["type"] == "url" or re.fullmatch(known, source["media_type"]), "media_type")
        elif kind == "tool_result":
            for inner in block["content"] if isinstance(block["content"], list) else ():
                self.check_block(inner, seen, body)
        elif kind == "web_search_tool_result":
            need(block["tool_use_id"] in seen, "A search result without its server_tool_use")
        else:
            need(kind == "server_tool_use" and block["input"], f"Unknown block type {kind}")
            seen.add(block["id"])

    def blocks(self, item):
        """The start of an item's block, and its deltas."""
        if isinstance(item, tuple):
            return item
        if isinstance(item, ToolCall):
            start = {"type": "tool_use", "id": item.id, "name": item.name, "input": {}}
            pieces = ["", *halves(item.arguments.replace("{}", ""))]
            return start, [{"type": "input_json_delta", "partial_json": p} for p in pieces]
        if item == Reasoning("[redacted]"):
            return {"type": "redacted_thinking", "data": self.sign("redacted")}, []
        if isinstance(item, Reasoning):
            deltas = [{"type": "thinking_delta", "thinking": half} for half in halves(item.text)]
            deltas.append({"type": "signature_delta", "signature": self.sign(item.text)})
            return {"type": "thinking", "thinking": "", "signature": ""}, deltas
        return {"type": "text", "text": ""}, [
            {"type": "text_delta", "text": h} for h in halves(item)
        ]

    def searched(self, found):
        """The blocks of a web search and of the text that cites it."""
        id, page = f"srvtoolu_{len(self.requests)}", {"url": found.url, "title": found.title}
        use = {"type": "server_tool_use", "id": id, "name": "web_search", "input": {}}
        hit = {"type": "web_search_result", "encrypted_content": "sealed", **page}
        cited = {"type": "web_search_result_location", "encrypted_index": "i", **page}
        start, deltas = self.blocks(found.text)
        return [
            (use, [{"type": "input_json_delta", "partial_json": '{"query": "it"}'}]),
            ({"type": "web_search_tool_result", "tool_use_id": id, "content": [hit]}, []),
            (
                start,
                [{"type": "citations_delta", "citation": cited | {"cited_text": "x"}}, *deltas],
            ),
        ]

    def stream(self, *items, finish=None, cut=None, failure=None):
        """A reply. `cut` is a `Raw.then` that comes in place of its end, and `failure` an error."""
        counts = {"input_tokens": 10, "output_tokens": 1}
        body, self._paused = self.requests[-1], finish == "pause_turn"
        message = {"id": "msg_1", "role": "assistant", "model": "served", "content": []}
        if self.caches:
            counts, message["model"] = counts | self._counts(body), body["model"]
        items = [b for i in items for b in (self.searched(i) if isinstance(i, Found) else [i])]
        for thought in (item for item in items if isinstance(item, Reasoning)):
            self._orders[self.sign(thought.text)] = [self.blocks(i)[0]["type"] for i in items]
            self._bound[self.sign(thought.text)] = [*map(_unmarked, self._prefix(body, None))]
        sent = [{"type": "message_start", "message": message | {"usage": counts}}, {"type": "ping"}]
        for index, item in enumerate(items):
            start, deltas = self.blocks(item)
            sent.append({"type": "content_block_start", "index": index, "content_block": start})
            sent += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
            sent.append({"type": "content_block_stop", "index": index})
        if failure:
            sent.append(
                {"type": "error", "error": {"type": "overloaded_error", "message": failure}}
            )
        elif not cut:
            called = any(isinstance(item, ToolCall) for item in items)
            delta = {"stop_reason": finish or ("tool_use" if called else "end_turn")}
            sent.append({"type": "message_delta", "delta": delta, "usage": {"output_tokens": 5}})
            sent.append({"type": "message_stop"})
        pieces = [f"event: {e['type']}\ndata: {json.dumps(e)}\n\n".encode() for e in sent]
        return Raw(pieces, cut or "end")


def _unmarked(block):
    return json.dumps({k: v for k, v in block.items() if k != "cache_control"}, sort_keys=True)


def _either(fields, camel):
    """Google's APIs take each name in two spellings."""
    return fields.get(camel, fields.get(re.sub("([A-Z])", r"_\1", camel).lower()))


class GeminiServer(VendorServer):
    """`streamGenerateContent`, with the checks of Gemini 3. It gives its calls no ids."""

    model, root = "gemini/gemini-3-flash-preview", "/v1beta"
    path = r"/v1beta/models/[\w.-]+:streamGenerateContent\?.*alt=sse.*"

    def __init__(self, *replies):
        super().__init__(*replies)
        self.signatures = []

    def error(self, status, message, headers=None):
        name = "INVALID_ARGUMENT" if status == 400 else "UNAVAILABLE"
        body = {"error": {"code": status, "message": message, "status": name}}
        return as_json(body, status, headers)

    def check(self, body):
        need(body["contents"][-1]["role"] == "user", "The request must end with a user turn.")
        waiting, called, unsigned, last = [], [], False, None
        for content in body["contents"]:
            parts = content["parts"]
            need(parts and content["role"] in ("user", "model"), "An empty or odd turn")
            calls = [part for part in parts if _either(part, "functionCall")]
            results = list(filter(None, (_either(part, "functionResponse") for part in parts)))
            need([r["name"] for r in results] == waiting, "Function responses do not match calls.")
            need(not calls or last == "user", "A function call turn must come after a user turn.")
            for part in parts:
                signature = _either(part, "thoughtSignature")
                known = (None, SKIP_SIGNATURE, *self.signatures)
                need(signature in known, "Corrupted thought signature.")
                need(part.get("text") != "" or signature, "An empty text parameter")
            if calls:
                unsigned = unsigned or not _either(calls[0], "thoughtSignature")
            elif content["role"] == "user" and not results:
                unsigned = False
            waiting, last = [_either(c, "functionCall")["name"] for c in calls], content["role"]
            called += waiting
        need(all(map(is_legal, called)), "Invalid function name.")
        kinds = {bool(_either(tool, "functionDeclarations")) for tool in body.get("tools", ())}
        both = body.get("toolConfig", {}).get("includeServerSideToolInvocations")
        need(len(kinds) < 2 or both, "Built-in tools and function calling cannot be combined.")
        need(not unsigned, "Function call is missing a thought_signature in functionCall parts.")
        as_json = _either(body.get("generationConfig", {}), "responseMimeType")
        need(not (as_json and body.get("tools")), "Function calling with JSON is unsupported.")

    def stream(self, *items, finish="STOP", cut=None, failure=None):
        parts, sources = [], []
        for item in items:
            if isinstance(item, Found):
                parts += [{"toolCall": {"toolType": "GOOGLE_SEARCH_WEB"}}, {"text": item.text}]
                sources.append({"web": {"uri": item.url, "title": item.title}})
            elif isinstance(item, ToolCall):
                parts.append(
                    {"functionCall": {"name": item.name, "args": json.loads(item.arguments)}}
                )
            elif isinstance(item, Reasoning):
                parts.append({"text": item.text, "thought": True})
            else:
                parts += [{"text": half} for half in halves(item)]
        parts.append({"text": ""})
        self.signatures.append(self.sign(len(self.signatures)))
        signed = next((part for part in parts if "functionCall" in part), parts[-1])
        signed["thoughtSignature"] = self.signatures[-1]
        sent = [
            {"candidates": [{"content": {"role": "model", "parts": [part]}, "index": 0}]}
            | {"modelVersion": "served", "responseId": "r1"}
            for part in parts
        ]
        sent[-1]["candidates"][0]["finishReason"] = finish
        sent[-1]["candidates"][0]["groundingMetadata"] = {"groundingChunks": sources}
        counts = {"promptTokenCount": 10, "candidatesTokenCount": 5, "totalTokenCount": 15}
        sent[-1]["usageMetadata"] = counts
        if failure:
            sent[-1] = {"error": {"code": 503, "message": failure, "status": "UNAVAILABLE"}}
        return events(*(sent[:-1] if cut else sent), then=cut or "end")


class _ChatLike(VendorServer):
    root, path = "/v1", "/v1/chat/completions"

    def check(self, body):
        reason = chat_server.complaint(body)
        need(reason is None, f"The server refuses {reason}.")

    def stream(self, *items, finish=None, cut=None, failure=None):
        sent, calls = [chunk(role="assistant", content="")], 0
        for item in items:
            if isinstance(item, ToolCall):
                call = chat_server.fragment(item.arguments, name=item.name, id=item.id, index=calls)
                sent.append(call)
                calls += 1
            elif isinstance(item, Reasoning):
                sent += map(self.thought, halves(item.text))
            else:
                sent += [chunk(content=half) for half in halves(item)]
        if failure:
            sent.append({"error": {"message": failure, "code": 503}})
        elif not cut:
            sent += [usage() | chunk(finish or ("tool_calls" if calls else "stop")), DONE]
        return events(*sent, then=cut or "end")


class MistralServer(_ChatLike):
    model = "mistral/magistral-medium-latest"
    fields = frozenset(
        {"model", "messages", "stream", "tools", "tool_choice", "parallel_tool_calls", "stop"}
    )
    fields |= {"max_tokens", "temperature", "top_p", "random_seed", "response_format"}
    fields |= {"reasoning_effort", "prompt_mode", "presence_penalty", "frequency_penalty"}

    def thought(self, text):
        return chunk(content=[{"type": "thinking", "thinking": [{"type": "text", "text": text}]}])

    def error(self, status, message, headers=None):
        return as_json({"object": "error", "message": message, "code": None}, status, headers)

    def check(self, body):
        super().check(body)
        need(body.keys() <= self.fields, f"Extra inputs: {body.keys() - self.fields}")
        last = None
        for message in body["messages"]:
            known = {"role", "content", "tool_calls", "tool_call_id", "name"}
            need(message.keys() <= known, f"Extra inputs: {message.keys() - known}")
            need((last, message["role"]) != ("tool", "user"), "Role 'user' after role 'tool'")
            for call in message.get("tool_calls") or ():
                good = re.fullmatch("[a-zA-Z0-9]{9}", call["id"])
                need(good, "Tool call id must be a-z, A-Z, 0-9, with a length of 9.")
            for part in message["content"] if isinstance(message.get("content"), list) else ():
                kinds = ("text", "image_url", "document_url", "thinking")
                need(part["type"] in kinds or "file_id" in part, f"A bad {part['type']} chunk")
            last = message["role"]


class DeepSeekServer(_ChatLike):
    """DeepSeek in thinking mode, which is its default."""

    model = "deepseek/deepseek-v4-pro"

    def thought(self, text):
        return chunk(content=None, reasoning_content=text)

    def check(self, body):
        super().check(body)
        kind = body.get("response_format", {}).get("type")
        need(kind != "json_schema", "This response_format type is unavailable now")
        for message in body["messages"]:
            text_only = isinstance(message.get("content"), str | None)
            need(text_only or "flash" in body["model"], "unknown variant, expected `text`")
            if message["role"] == "assistant" and body.get("tools"):
                need(message.get("reasoning_content"), "`reasoning_content` must be passed back")
