"""An MCP server's address or command, and how to describe it without leaking its keys."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import pairwise
from urllib.parse import unquote

from rath.errors import ConfigError

StrPath = str | os.PathLike[str]
_URL = re.compile(r"(?i)(https?://)(?:[^/?#]*@)?([^/?#\s]*)")
_IN_URL = re.compile(r"://[^/:@]*:([^/]*)@|[?&][^=&]*=([^&#]*)")
_SECRET_FLAG = re.compile(r"(?i)-.*(key|token|secret|password|header)")


class Target:
    """A `url` with its `headers`, or a `command` with its `env` and `cwd`.

    Attributes:
        label: Names the server. Arguments and the rest of a URL often hold keys, so it omits them.
    """

    def __init__(
        self,
        where: StrPath | Sequence[StrPath],
        env: Mapping[str, str] | None,
        cwd: StrPath | None,
        headers: Mapping[str, str] | None,
    ) -> None:
        self.env, self.cwd = _strings("env", env), cwd
        self.headers = {name: text.strip() for name, text in _strings("headers", headers).items()}
        for name, text in self.headers.items():
            if not (re.fullmatch(r"[\w.-]+", name, re.A) and re.fullmatch("[ -~]*", text)):
                raise ConfigError("MCP: each header must be a name and one line of ASCII text.")
        self.url, self.command = "", []
        if isinstance(where, str) and _URL.match(where.strip()):
            self.url, self.label = where.strip(), origin_of(where.strip())
            if env or cwd:
                raise ConfigError("MCP: env= and cwd= are for a command. A URL takes headers=.")
        else:
            self.command = _words(where)
            rest = [word for word in self.command[1:] if word not in ("-y", "-m", "run")]
            named = [word for word in rest[:1] if re.fullmatch(r"(?!-)[\w@./\\-]+", word)]
            self.label = " ".join([os.path.basename(self.command[0]), *named])
            if headers:
                raise ConfigError("MCP: headers= is for a URL. A command takes env=.")

        secrets = [*self.env.values(), *self.headers.values()]
        for flag, value in pairwise([*self.command, ""]):
            if _SECRET_FLAG.match(flag):
                secrets.append(flag.partition("=")[2] or value)
        for word in (self.url, *self.command):
            secrets += ["".join(groups) for groups in _IN_URL.findall(word)]
        secrets += [unquote(secret) for secret in secrets]
        # Mask each word separately, to cover "Bearer KEY" and multi-line keys. Short words are not
        # keys.
        words = {word for secret in secrets for word in secret.split() if len(word) >= 6}
        self._secrets = sorted(words - {"Bearer"}, key=len, reverse=True)

    def without_keys(self, text: str) -> str:
        """`text` with `***` for every value that may be a key."""
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text


def origin_of(url: str) -> str:
    """Only the scheme, the host and the port. Some servers take their key in the path."""
    return "".join(found.groups()) if (found := _URL.match(url)) else url


def _strings(option: str, values: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(values, Mapping | None):
        raise ConfigError(f"MCP: {option}= takes a dict, not a {type(values).__name__}.")
    for name, value in (values or {}).items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise ConfigError(
                f"MCP: {option}[{name!r}] must be a string, not {type(value).__name__}."
            )
    return dict(values or {})


def _words(command: StrPath | Sequence[StrPath]) -> list[str]:
    words: list[str] = []
    try:
        if isinstance(command, str):
            words = shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)
        else:
            words = [*map(os.fsdecode, [command] if isinstance(command, os.PathLike) else command)]
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"MCP cannot read its command ({error}). Pass a list of strings."
        ) from None
    if not words or re.search(r"^$|://|^\w+=", words[0]):
        raise ConfigError(
            "MCP takes an http:// or https:// URL, or a command that starts with a program. "
            "Variables go in env=."
        )
    return words
