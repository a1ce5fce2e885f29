"""The agents of the desk, their tools, and the router over them."""

from datetime import date
from importlib.util import find_spec
from pathlib import Path

import rath
from rath.examples.hr_desk.routes import EXAMPLES
from rath.examples.hr_records import Employee, Kind
from rath.llm.local import DEFAULT_MODEL
from rath.routing import Classifier

HANDBOOK = Path(__file__).with_name("handbook")
_ROUTING_EXTRA = ("huggingface_hub", "numpy", "onnx", "onnxruntime", "safetensors", "tokenizers")


# `type` is the name that the small embedded model writes, whatever the schema says.
@rath.tool
def leave_balance(type: Kind, ctx: rath.Context[Employee]) -> str:
    """Get the employee's remaining days of leave, and the dates already booked."""
    booked = [f"Booked: {leave}" for leave in ctx.deps.requests() if leave.kind == type]
    return "\n".join([f"{ctx.deps.balance(type)} {type} days left", *booked])


@rath.tool
def request_leave(type: Kind, start: date, end: date, ctx: rath.Context[Employee]) -> str:
    """Book time off, from the first day to the last (YYYY-MM-DD)."""
    booked = ctx.deps.request(type, start, end)
    return f"Booked {booked}. {ctx.deps.balance(type)} {type} days left."


def build_desk(
    handbook: str | Path | rath.FileSearch = HANDBOOK,
    *,
    classifier: Classifier | None = None,
    min_confidence: float = 0.8,
) -> rath.Router:
    """The desk. Run it with an `Employee` as `deps`.

    Args:
        handbook: The folder that the policy agent searches, or a search, such as a hosted one.
        classifier: Routes without a model call when it is sure. With none, the model routes.
        min_confidence: How sure that is. With 0, the model is never asked to route.
    """
    if not isinstance(handbook, rath.FileSearch):
        handbook = rath.FileSearch(handbook, description="Search the company handbook.", limit=3)
    leave = rath.Agent(
        lambda ctx: f"You handle the employee's time off with your tools. Today is {date.today()}.",
        name="leave",
        description="The employee's own time off: days left, booking leave, and what is booked",
        tools=[leave_balance, request_leave],
        max_tool_rounds=4,
    )
    policy = rath.Agent(
        "Search the company handbook, and answer briefly from what you find. "
        "If it has no answer, say so.",
        name="policy",
        description="Company rules and benefits for everyone, as the handbook gives them",
        tools=[handbook],
        provider=rath.Provider(tool_choice="required"),  # No answer from memory.
    )
    general = rath.Agent(
        "You are an HR help desk. You can only check leave balances, book time off and answer "
        "questions about company policy. Reply in one or two sentences, and say what you can do.",
        name="general",
    )
    return rath.Router(
        [leave, policy],
        name="hr_desk",
        default=general,
        classifier=classifier,
        min_confidence=min_confidence,
    )


def desk_for(model: str | None, handbook: str | Path = HANDBOOK) -> rath.Router:
    """The desk as it suits a model, with a classifier if the `routing` extra is installed."""
    # The embedded model routes little better than chance, so the classifier always decides.
    embedded = model == DEFAULT_MODEL
    classify = embedded or all(map(find_spec, _ROUTING_EXTRA))
    return build_desk(
        handbook,
        classifier=Classifier.fit(EXAMPLES) if classify else None,
        min_confidence=0 if embedded else 0.8,
    )
