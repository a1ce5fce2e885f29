"""What a tool returns, and the text that the model reads of it."""

import json
from collections.abc import Sequence
from typing import Any

import attrs

from rath._base.jsonvalue import freeze
from rath.errors import ConfigError, DataError, RunError
from rath.llm.parts import Artifact

MAX_RESULT_CHARS = 100_000
_READABLE = json.JSONEncoder(separators=(",", ":"), allow_nan=False, ensure_ascii=False)


class ToolFailure(RunError):
    """A failure that an MCP server reported. Its text is all there is to say: no traceback."""


@attrs.frozen(init=False)
class ToolResult:
    """A `value` for the model, and one `artifact` or a sequence of them for the program."""

    value: Any
    artifacts: tuple[Artifact, ...]

    def __init__(self, value: Any, artifact: Artifact | Sequence[Artifact] | None = None) -> None:
        artifacts: tuple[Artifact, ...] = ()
        if artifact is not None:
            several = isinstance(artifact, Sequence) and not isinstance(artifact, str | bytes)
            artifacts = tuple(artifact) if several else (artifact,)  # type: ignore[arg-type,assignment]
            for item in artifacts:
                if not isinstance(item, Artifact):
                    raise ConfigError(
                        f"ToolResult got a {type(item).__name__} as an artifact. "
                        "Wrap it: rath.Artifact(label, data)."
                    )
        object.__setattr__(self, "value", value)
        object.__setattr__(self, "artifacts", artifacts)


@attrs.frozen
class Handoff:
    """A tool's result that ends its agent's part of the turn, and lets another workflow answer.

    Attributes:
        workflow: The one that takes over, or under a router the name of one of its workflows.
        reason: Why. It is recorded as the decision's `reply`.
    """

    workflow: Any
    reason: str = attrs.field(default="", validator=attrs.validators.instance_of(str))

    @property
    def name(self) -> str | None:
        """The workflow's name, or `None` if the router is to choose."""
        workflow = self.workflow
        return None if workflow is None else str(getattr(workflow, "name", workflow))


def render(value: object) -> tuple[str, int]:
    """The text for the model, cut if it is too long, and its size in UTF-8 before the cut.

    Raises:
        DataError: The value has no JSON form.
    """
    try:
        # `str.__str__` makes a plain string of a subclass, such as a member of an enum.
        text = str.__str__(value) if isinstance(value, str) else _READABLE.encode(freeze(value))
    except DataError:
        raise
    except (TypeError, ValueError) as error:
        raise DataError(f"The result has no JSON form ({error}). Return a string.") from error
    size = len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
    if len(text) > MAX_RESULT_CHARS:
        note = f"[Cut: these are the first {MAX_RESULT_CHARS:,} of {len(text):,} characters.]"
        text = f"{text[:MAX_RESULT_CHARS]}\n{note}"
    return text, size
