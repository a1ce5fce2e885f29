"""The tool with which a model asks the user a question, and waits for the answer."""

from typing import Annotated, Any

from pydantic import Field

from rath.tools.context import Context
from rath.tools.tool import tool


@tool
async def ask_user(
    question: Annotated[str, Field(min_length=1)],
    ctx: Context[Any],
    options: list[str] | None = None,
) -> str:
    """Ask the user for something that you need and cannot look up, and get their answer.

    Args:
        question: One clear question.
        options: Likely answers to offer. The user may still answer something else.
    """
    kind: Any = Annotated[str, Field(examples=options)] if options else str
    answer: str = await ctx.aask(question, kind)
    return answer
