"""A trace as the lines of a tree."""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from rath._base.terminal import exact, one_line
from rath.llm.usage import NO_USAGE, Usage
from rath.session.trace import Step, Trace


@attrs.define
class _Node:
    """One invocation of a workflow. `scope_id` is `None` until it has a step of its own."""

    name: str
    scope_id: str | None = None
    children: list[_Node | Step] = attrs.Factory(list)

    def steps(self) -> Iterator[Step]:
        for child in self.children:
            yield from child.steps() if isinstance(child, _Node) else [child]


def tree(trace: Trace) -> Iterator[str]:
    """Each invocation of a workflow, with its steps in the order in which they began."""
    root = _Node("")
    scopes: dict[tuple[tuple[str, ...], str], _Node] = {}
    latest: dict[tuple[str, ...], _Node] = {(): root}

    def opened(path: tuple[str, ...]) -> _Node:
        # A step does not name its parent scope, so assume the latest scope on its path.
        parent = latest.get(path[:-1]) or opened(path[:-1])
        for below in [other for other in latest if other[: len(path)] == path]:
            del latest[below]
        latest[path] = node = _Node(path[-1])
        parent.children.append(node)
        return node

    for step in sorted(trace, key=lambda step: step.started):
        path = tuple(step.path)
        if (node := scopes.get((path, step.scope_id))) is None:
            node = latest.get(path)
            if node is None or (path and node.scope_id is not None):
                node = opened(path)
            node.scope_id = step.scope_id
            scopes[path, step.scope_id] = node
        node.children.append(step)
    for child in root.children:
        yield from _lines(child, "", "")


def _lines(item: _Node | Step, first: str, rest: str) -> Iterator[str]:
    if isinstance(item, Step):
        error = "" if item.error is None else f"  {item.status}: {one_line(item.error, 200)}"
        error = (
            f", {item.retries} {'retry' if item.retries == 1 else 'retries'}" * bool(item.retries)
            + error
        )
        name = one_line(item.name, 80) or "(none)"
        if "answer" in item.detail:
            name += f" -> {one_line(exact(repr(item.detail['answer'])), 80)}"
        if "edited" in item.detail:
            asked, ran = (exact(item.detail[key]) for key in ("arguments", "edited"))
            name += f" (asked {one_line(asked, 200)}, ran {one_line(ran, 200)})"
        if "denied" in item.detail:
            error = f"  denied: {one_line(item.detail['denied'], 200)}".removesuffix(": ")
        yield f"{first}{one_line(item.kind)} {name}  {figures(item.seconds, item.usage)}{error}"
        return
    steps = Trace(tuple(item.steps()))
    seconds = max(s.started + s.seconds for s in steps) - min(s.started for s in steps)
    yield f"{first}{one_line(item.name, 80)}  {figures(seconds, steps.usage)}"
    for child in item.children[:-1]:
        yield from _lines(child, f"{rest}├─ ", f"{rest}│  ")
    yield from _lines(item.children[-1], f"{rest}└─ ", f"{rest}   ")


def figures(seconds: float, usage: Usage | None) -> str:
    parts = [f"{seconds:.2f} s"]
    if usage is not None and usage != NO_USAGE:
        known = usage.total_tokens is not None
        tokens = f"{usage.input_tokens:,} in, {usage.output_tokens:,} out" if known else None
        parts.append(tokens or "tokens unknown")
        if usage.cost is not None:
            parts.append(f"${usage.cost:.4f}")
    return ", ".join(parts)
