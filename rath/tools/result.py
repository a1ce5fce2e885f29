"""Tool results, and their conversion to text for the model."""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import attrs

from rath._base.frames import labelled
from rath._base.jsonvalue import freeze
from rath.errors import ConfigError, DataError, RunError
from rath.llm.parts import Artifact, Citation, File, Image, name_of

MAX_RESULT_CHARS = 100_000
_READABLE = json.JSONEncoder(separators=(",", ":"), allow_nan=False, ensure_ascii=False)


class ToolFailure(RunError):
    """An expected failure that a tool reports. It is logged without a traceback."""


@attrs.frozen(init=False)
class ToolResult:
    """A tool's result with a `value` for the model and artifacts for your program.

    `artifact` is one `Artifact` or a sequence of them, which the model never sees. `citations` are
    the sources of the value, and are added to `session.citations`.
    """

    value: Any
    artifacts: tuple[Artifact, ...]
    citations: tuple[Citation, ...]

    def __init__(
        self,
        value: Any,
        artifact: Artifact | Sequence[Artifact] | None = None,
        *,
        citations: Iterable[Citation] = (),
    ) -> None:
        citations = tuple(citations)
        if not all(isinstance(source, Citation) for source in citations):
            raise ConfigError("ToolResult's citations must be rath.Citation(url=...) objects.")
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
        object.__setattr__(self, "citations", citations)


@attrs.frozen
class Handoff:
    """Return this from a tool to hand the conversation to another workflow, which then answers.

    Attributes:
        workflow: The workflow that takes over. Under a router, it may be the name of one of the
            router's workflows.
        reason: The reason for the hand-off. It is recorded as the decision's `reply`.
    """

    workflow: Any
    reason: str = attrs.field(default="", validator=attrs.validators.instance_of(str))

    @property
    def name(self) -> str | None:
        """The workflow's name, or `None` if the router is to choose."""
        workflow = self.workflow
        return None if workflow is None else str(getattr(workflow, "name", workflow))


class Rendered(NamedTuple):
    """A result as the model gets it.

    Attributes:
        text: The text, truncated if it is too long.
        size: The size in bytes of the untruncated text and the attachments.
        attachments: The images and files in the value. The text has a label in the place of each.
    """

    text: str
    size: int
    attachments: tuple[Image | File, ...]


def as_json(value: object) -> tuple[Any, tuple[Image | File, ...]]:
    """A tool's value as JSON, with a label in the place of each attachment, and the attachments.

    Raises:
        DataError: The value has no JSON form.
    """
    if isinstance(value, str):
        return str.__str__(value), ()  # A plain string of a subclass, such as a member of an enum.
    attachments: list[Image | File] = []
    try:
        return freeze(value, convert=partial(_convert, attachments)), tuple(attachments)
    except DataError:
        raise
    except (TypeError, ValueError) as error:
        raise DataError(f"The result has no JSON form ({error}). Return a string.") from error


def _convert(attachments: list[Image | File], item: Any) -> object:
    if isinstance(item, Image | File):
        attachments.append(item)
        return _label(len(attachments), item)
    if hasattr(type(item), "__pydantic_serializer__"):
        return _own_dump(item, partial(_convert, attachments))
    return labelled(item)


def _label(number: int, attachment: Image | File) -> str:
    return f"[Attachment {number}: {name_of(attachment)}]"


def reattached(plain: Any, attachments: Sequence[Image | File]) -> Any:
    """Undo the labelling of `as_json`, putting each attachment back in place of its label."""
    labels = {_label(number, one): one for number, one in enumerate(attachments, 1)}

    def visit(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: visit(inner) for key, inner in item.items()}
        return list(map(visit, item)) if isinstance(item, list) else labels.get(item, item)

    return visit(plain)


def whole_text(value: object) -> tuple[str, tuple[Image | File, ...]]:
    """A tool's value as text of any length, and the attachments in it.

    Raises:
        DataError: The value has no JSON form.
    """
    plain, attachments = as_json(value)
    return plain if isinstance(value, str | Image | File) else _READABLE.encode(plain), attachments


def render(value: object) -> Rendered:
    """What the model gets of a tool's value.

    Raises:
        DataError: The value has no JSON form.
    """
    text, attachments = whole_text(value)
    size = len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
    if len(text) > MAX_RESULT_CHARS:
        note = f"[Cut: these are the first {MAX_RESULT_CHARS:,} of {len(text):,} characters.]"
        text = f"{text[:MAX_RESULT_CHARS]}\n{note}"
    size += sum(len(attachment.data or b"") for attachment in attachments)
    return Rendered(text, size, attachments)


def _own_dump(value: Any, convert: Callable[[Any], object]) -> Any:
    """Serialise a pydantic model or dataclass with its own rules, so secrets stay hidden."""
    import pydantic
    from pydantic_core import PydanticSerializationError

    if isinstance(value, pydantic.BaseModel):
        dump: Callable[..., str | bytes] = value.model_dump_json
    else:
        dump = partial(pydantic.TypeAdapter(type(value)).dump_json, value)
    try:
        return json.loads(dump())
    except PydanticSerializationError:  # It holds a type that pydantic does not know.
        return json.loads(dump(fallback=partial(freeze, convert=convert)))
