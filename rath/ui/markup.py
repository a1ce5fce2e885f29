"""Rendering untrusted text as HTML.

Untrusted text must never reach Streamlit's own Markdown, which loads images and obeys directives.
Widget labels are Markdown too. So such text is escaped or rendered here, and drawn with `st.html`.
"""

import html
import json
import re
from collections.abc import Sequence

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markdown_it.utils import EnvType, OptionsDict

from rath._base import terminal
from rath.llm import Usage

MAX_CHARS = 200_000  # A browser stalls on a tool result of megabytes.
MAX_BRACKETS = 5_000  # The parser looks up to 100 brackets ahead from each for the end of a link.


def _cut(value: str) -> str:
    more = len(value) - MAX_CHARS
    return terminal.printable(value[:MAX_CHARS]) + (
        f"\n[{more:,} more characters]" if more > 0 else ""
    )


def text(value: str) -> str:
    return html.escape(_cut(value))


def literal(value: str) -> str:
    """Escape one line of untrusted text for use as a button's label, which is Markdown.

    Streamlit replaces some directives before it parses Markdown, so a backslash is not enough. A
    zero-width space after each punctuation mark prevents that.
    """
    return re.sub(r"[!-/:-@\[-`{-~]", "\\\\\\g<0>\u200b", value)


def tag(name: str, kind: str, *inner: str) -> str:
    """Wrap HTML in an element of the class `rath-KIND`. The content is not escaped."""
    return f'<{name} class="rath-{kind}">{"".join(inner)}</{name}>'


def code(value: str) -> str:
    return f"<pre>{text(value)}</pre>"


def exact(value: object) -> str:
    """Render a value as JSON in full, with invisible characters escaped."""
    lines = json.dumps(value, ensure_ascii=False, indent=2).split("\n")
    seen = "\n".join(map(terminal.exact, lines))
    return f"<pre>{html.escape(seen)}</pre>"


def figures(usage: Usage, seconds: float) -> str:
    parts = [f"{seconds:.1f} s"]
    if usage.total_tokens is None:
        parts.append("tokens not reported")
    else:
        parts.append(f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out")
    parts.append("cost unknown" if usage.cost is None else f"${usage.cost:.4f}")
    return " · ".join(parts)


class _Renderer(RendererHTML):
    def image(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        return text(f"[image: {tokens[idx].content or 'no description'}]")

    def link_open(
        self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType
    ) -> str:
        link = tokens[idx]
        # A reference repeats its address wherever it is used, which could come to gigabytes.
        env["linked"] = env.get("linked", 0) + len(str(link.attrs["href"]))
        if env["linked"] > MAX_CHARS:
            return "<a>"
        # The title shows where a link leads, whatever its words say.
        link.attrs.update(target="_blank", rel="noopener noreferrer", title=link.attrs["href"])
        return self.renderToken(tokens, idx, options, env)


class _Markdown(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return re.match(r"https?://|mailto:", url, re.IGNORECASE) is not None


_OPTIONS = {"html": False, "breaks": True}
_MARKDOWN = _Markdown("js-default", _OPTIONS, renderer_cls=_Renderer)
_NO_LINKS = _Markdown("js-default", _OPTIONS, renderer_cls=_Renderer)
_NO_LINKS.disable(["link", "image", "reference"])


def markdown(value: str) -> str:
    """Markdown with tables, and with no raw HTML and no images."""
    shown = _cut(value)
    parser = _MARKDOWN if shown.count("[") <= MAX_BRACKETS else _NO_LINKS
    return tag("div", "answer", parser.render(shown))
