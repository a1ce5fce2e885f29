"""What the request bodies of Chat Completions and of the Responses API have in common."""

from abc import abstractmethod
from typing import Annotated, Any, Self

from rath.serve.bodies import Body, Ignored, Only, WorkflowName, validated
from rath.serve.prompt import Prompt


class OpenAiRequest(Body):
    model: WorkflowName
    stream: bool = False

    # A model may always answer in text, so a client's tools matter only if it forces a call.
    tools: Ignored = None
    tool_choice: Annotated[Any, Only("auto", "none")] = None
    top_logprobs: Annotated[Any, Only(0)] = None

    # No client depends on these for the form of the answer.
    temperature: Ignored = None
    top_p: Ignored = None
    frequency_penalty: Ignored = None
    presence_penalty: Ignored = None
    parallel_tool_calls: Ignored = None
    user: Ignored = None
    safety_identifier: Ignored = None
    metadata: Ignored = None
    service_tier: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None

    @classmethod
    def read(cls, body: dict[str, Any]) -> tuple[Self, Prompt]:
        asked = validated(cls, body)
        return asked, asked.prompt()

    @abstractmethod
    def prompt(self) -> Prompt: ...
