"""`select_session`: asking a model to pick from a menu, for code that builds its own router."""

from rath._base.threads import block
from rath.engine.select import ask_for_index, fault_of, integers_in
from rath.errors import ConfigError, RoutingError
from rath.llm.messages import RathLLMChatResponse
from rath.llm.provider import Provider
from rath.session.loop import SessionLoopExecutor, model_of, traced_scope
from rath.session.session import Session, as_agent_session, as_session


async def aselect_session(
    user_session: Session,
    agent_session: Session,
    *workflow_descriptions: str,
    agent_provider: Provider | str | None = None,
    executor: SessionLoopExecutor | None = None,
) -> tuple[int, str]:
    """The async form of `select_session`."""
    if not workflow_descriptions:
        return -1, ""
    if not all(isinstance(text, str) for text in workflow_descriptions):
        raise ConfigError("Each description must be a string. Unpack a list with *descriptions.")
    session, rubric = as_session(user_session), as_agent_session(agent_session)

    def validate(response: RathLLMChatResponse, step: object) -> None:
        if fault := fault_of(response.primary_choice):
            error = RoutingError(f"The model's reply to the menu is no choice: {fault}.")
            error.session = session
            raise error

    model = model_of(agent_provider, await session, executor, emit_deltas=False)
    response = await ask_for_index(
        session, rubric, workflow_descriptions, model, traced_scope(), validate=validate
    )
    index = next(iter(integers_in(response.primary_choice.message.content or "")), -1)
    if 0 <= index < len(workflow_descriptions):
        return index, workflow_descriptions[index]
    return -1, ""


def select_session(
    user_session: Session,
    agent_session: Session,
    *workflow_descriptions: str,
    agent_provider: Provider | str | None = None,
    executor: SessionLoopExecutor | None = None,
) -> tuple[int, str]:
    """Ask the model once which description fits, and return `(index, description)`.

    `agent_session` holds the instructions for choosing. The first integer in the reply decides. The
    result is `(-1, "")` if that is -1, missing or out of range, or if there are no descriptions.

    Raises:
        ConfigError: There is no provider. It is a `ValueError`.
        RoutingError: The reply is empty, calls tools, or has an unknown finish reason.
    """
    return block(
        lambda: aselect_session(
            user_session,
            agent_session,
            *workflow_descriptions,
            agent_provider=agent_provider,
            executor=executor,
        )
    )
