"""The body of a chat completion: what is honoured, what is ignored and what is refused."""

from typing import Annotated, Any

from rath.serve.bodies import Body, Ignored, Only, Part, TokenLimit, WorkflowName
from rath.serve.messages import Messages, read_session
from rath.serve.prompt import Prompt


class StreamOptions(Part):
    include_usage: bool | None = None


class ChatRequest(Body):
    """A conversation for a workflow to answer, with its own tools and settings, as one text."""

    model: WorkflowName
    messages: Messages
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None

    # A model may always answer in text, so a client's tools matter only if it forces a call.
    tools: Ignored = None
    functions: Ignored = None
    tool_choice: Annotated[Any, Only("auto", "none")] = None
    function_call: Annotated[Any, Only("auto", "none")] = None

    n: Annotated[Any, Only(1)] = None
    stop: Annotated[Any, Only([], "")] = None
    logprobs: Annotated[Any, Only(False)] = None
    top_logprobs: Annotated[Any, Only(0)] = None
    logit_bias: Annotated[Any, Only({})] = None
    modalities: Annotated[Any, Only(["text"])] = None
    response_format: Annotated[Any, Only({"type": "text"})] = None

    # No client depends on these for the form of the answer.
    temperature: Ignored = None
    top_p: Ignored = None
    top_k: Ignored = None
    min_p: Ignored = None
    seed: Ignored = None
    reasoning_effort: Ignored = None
    verbosity: Ignored = None
    frequency_penalty: Ignored = None
    presence_penalty: Ignored = None
    repetition_penalty: Ignored = None
    parallel_tool_calls: Ignored = None
    user: Ignored = None
    safety_identifier: Ignored = None
    metadata: Ignored = None
    store: Ignored = None
    service_tier: Ignored = None
    prediction: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None

    def prompt(self) -> Prompt:
        limit = min(filter(None, [self.max_tokens, self.max_completion_tokens]), default=None)
        return Prompt(self.model, read_session(self.messages, "messages"), max_tokens=limit)
