"""The body of a chat completion: what is honoured, what is ignored and what is refused."""

from typing import Annotated, Any

from rath.serve.bodies import Ignored, Only, Part, TokenLimit
from rath.serve.messages import Messages, read_session
from rath.serve.openai_request import OpenAiRequest
from rath.serve.prompt import Prompt


class StreamOptions(Part):
    include_usage: bool | None = None


class ChatRequest(OpenAiRequest):
    """A conversation for a workflow to answer, with its own tools and settings, as one text."""

    messages: Messages
    stream_options: StreamOptions | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None

    functions: Ignored = None
    function_call: Annotated[Any, Only("auto", "none")] = None

    n: Annotated[Any, Only(1)] = None
    stop: Annotated[Any, Only([], "")] = None
    logprobs: Annotated[Any, Only(False)] = None
    logit_bias: Annotated[Any, Only({})] = None
    modalities: Annotated[Any, Only(["text"])] = None
    response_format: Annotated[Any, Only({"type": "text"})] = None

    top_k: Ignored = None
    min_p: Ignored = None
    seed: Ignored = None
    reasoning_effort: Ignored = None
    verbosity: Ignored = None
    repetition_penalty: Ignored = None
    store: Ignored = None
    prediction: Ignored = None

    def prompt(self) -> Prompt:
        limit = min(filter(None, [self.max_tokens, self.max_completion_tokens]), default=None)
        return Prompt(self.model, read_session(self.messages, "messages"), max_tokens=limit)
