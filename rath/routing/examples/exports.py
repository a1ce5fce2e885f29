"""Training data of other tools: Rasa's and Dialogflow's is read, and the rest is named."""

import re
from collections.abc import Iterator
from typing import Any

from rath._base.separated import TableRow, check_cells
from rath._base.text import decode_text
from rath.errors import DataError
from rath.routing.examples.records import json_cell, json_values

RASA_YAML = re.compile(r"""(?m)^["']?nlu["']? *:\s*+(?:[-#\[]|\Z)""")

# [Paris](city), [Paris]{"entity": "city"} and [Paris][{"entity": "city"}, {"entity": "place"}]
_ENTITY = re.compile(r"\[([^\[\]]++)\](?:\([^()]++\)|\{[^{}]++\}|\[(?:[\s,]*+\{[^{}]++\})++\s*+\])")
# The phrases of an intent in one language, in Dialogflow ES and in Dialogflow CX.
_ES_PHRASES = re.compile(r"((?:.*/)?intents/[^/.][^/]*)_usersays_[\w-]+\.json")
_CX_PHRASES = re.compile(r"((?:.*/)?intents/([^/]+))/trainingPhrases/[\w-]+\.json")

_CONVERT = "Save its requests as CSV, with the columns text and label."
_UTTERANCES = "Save its list 'utterances' as a JSON file of its own, and read that."
_WHOLE_AGENT = "Export the whole agent as a JSON package, and read that zip file."
# Each is a pattern for the start of a file, or for the paths in a zip file.
_OTHERS = (
    (r"\A%PDF-", "a PDF", _CONVERT),
    (r"\APAR1\x15", "a Parquet file", _CONVERT),
    (r"\ASQLite format", "a SQLite database", _CONVERT),
    (r"\A\x1f\x8b", "compressed with gzip", "Unpack it first."),
    (r"\A\xd0\xcf\x11\xe0", "an old .xls, or has a password", "Save it as xlsx or CSV."),
    (r"(?i)\A\s*<(?:\?xml|!doctype|html|table)", "XML or HTML", _CONVERT),
    (r"^## *intent:", "Rasa's old Markdown", "Convert it with `rasa data convert nlu -f yaml`."),
    (
        r"^(?:stories|rules|intents|pipeline):\s*\n *[-#]",
        "Rasa data with no nlu key",
        "Use nlu.yml.",
    ),
    (r"\A(?:>.*\n|\s)*+# \S+\s*\n- ", "a LUIS .lu file", _CONVERT),
    (r'\A"?Intent Display Name"?[,;]', "Dialogflow CX's CSV of intents", _WHOLE_AGENT),
)
_OTHER_ARCHIVES = (
    (r"^content\.xml$", "an OpenDocument file", "Save it as xlsx or CSV."),
    (r"^(?:word|ppt)/", "a Word or PowerPoint file", _CONVERT),
    (r"/BotLocales/", "an Amazon Lex export", _CONVERT),
    (r"/utterances/utterances-\d+\.json$", "a Wit.ai export", "Read a file of its utterances/."),
    ("", "a zip file, but no workbook and no Dialogflow export", "Unpack it first."),
)
# Each is the keys of a file's first JSON object.
_OTHER_JSON = (
    ({"luis_schema_version"}, "a LUIS export", _UTTERANCES),
    ({"intents", "utterances"}, "a LUIS export", _UTTERANCES),
    ({"projectfileversion", "assets"}, "an Azure CLU export", _UTTERANCES),
    ({"intents", "dialog_nodes"}, "a Watson Assistant export", _CONVERT),
    ({"interactionmodel"}, "an Alexa interaction model", _CONVERT),
    ({"metadata", "resource"}, "an Amazon Lex export", _CONVERT),
    ({"trainingphrases"}, "one file of a Dialogflow export", _WHOLE_AGENT),
    ({"data", "istemplate"}, "one file of a Dialogflow export", _WHOLE_AGENT),
    ({"messages"}, "a file of chat messages", _CONVERT),
)


def _not_read(name: str, kind: str, advice: str) -> DataError:
    return DataError(f"{name} is {kind}, which is not read. {advice}")


def refuse_other_format(start: str, name: str) -> None:
    """Raise `DataError` if a file that starts so is in a known format that is not read."""
    for pattern, kind, advice in _OTHERS:
        if re.search(pattern, start, re.MULTILINE):
            raise _not_read(name, kind, advice)


def exported_json(first: Any, name: str) -> list[TableRow] | None:
    """The text and label of each example, if this first value of a file is another tool's."""
    first = first[0] if isinstance(first, list) and first else first
    if not isinstance(first, dict) or "text" in first:
        return None
    try:
        if "rasa_nlu_data" in first:  # Its entities are offsets, so its texts have no markup.
            examples = enumerate(first["rasa_nlu_data"].get("common_examples", ()), 1)
            return [
                TableRow(f"{name}, record {n}", [json_cell(e["text"]), _rasa_intent(e["intent"])])
                for n, e in examples
                if e.get("intent")  # Without one, it is an example of entities alone.
            ]
        if "usersays" in first:
            return list(_phrases(first, first["usersays"], name))
    except (AttributeError, LookupError, TypeError) as error:
        raise DataError(f"{name} is a damaged export ({error!r:.100}). Export it again.") from None
    for keys, kind, advice in _OTHER_JSON:
        if keys <= first.keys() and not first.keys() & {"label", "intent"}:
            raise _not_read(name, kind, advice)
    return None


def rasa_rows(text: str, name: str) -> list[TableRow]:
    """The text and label of each example in Rasa's YAML."""
    import yaml

    check_cells(text.count("\n"), name)
    try:  # Nodes know their lines, and leave an intent such as `no` or `007` as it is written.
        root: Any = yaml.compose(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        place = f"{name}, line {mark.line + 1}" if mark else name
        raise DataError(f"{place} is not valid YAML: {problem!s:.100}.") from None

    def value(node: Any, kind: type, wanted: str) -> Any:
        if not isinstance(node, kind):
            raise DataError(f"{name}, line {node.start_mark.line + 1}: Rasa has {wanted} here.")
        return node.value  # type: ignore[attr-defined]

    def fields(node: Any) -> dict[str, Any]:
        pairs = value(node, yaml.MappingNode, "keys with values")
        found = {value(key, yaml.ScalarNode, "a key"): inner for key, inner in pairs}
        if len(found) < len(pairs):
            raise DataError(f"{name}, line {node.start_mark.line + 1}: a key is given twice.")
        return found

    def examples(node: Any) -> Iterator[tuple[int, str]]:
        if isinstance(node, yaml.SequenceNode):
            for item in node.value:
                item = item if isinstance(item, yaml.ScalarNode) else fields(item).get("text", item)
                yield item.start_mark.line + 1, value(item, yaml.ScalarNode, "an example's text")
            return
        lines = value(node, yaml.ScalarNode, "examples").split("\n")
        for number, line in enumerate(map(str.strip, lines), node.start_mark.line + 2):
            if node.style == ">" or (line and not line.startswith(("-", "#"))):
                raise DataError(f"{name}, line {number}: put `- ` examples under `examples: |`.")
            if line.startswith("-") and line != "-":
                yield number, line[1:]

    rows, nlu = [], fields(root).get("nlu", root)
    for entry in value(nlu, yaml.SequenceNode, "a list") if nlu.value else ():
        # The other entries are synonyms, regular expressions and lookup tables.
        if "intent" in (found := fields(entry)):
            intent = _rasa_intent(value(found["intent"], yaml.ScalarNode, "an intent's name"))
            for line, example in examples(found.get("examples", entry)):
                rows.append(TableRow(f"{name}, line {line}", [_ENTITY.sub(r"\1", example), intent]))
            check_cells(2 * len(rows), name)
    return rows


def _rasa_intent(name: str) -> str:
    return name.partition("/")[0]  # In `faq/hours`, the second part only picks a canned response.


def dialogflow_rows(parts: dict[str, bytes], name: str) -> list[TableRow]:
    """The text and label of each training phrase in an agent's zip file."""

    def load(path: str) -> Any:
        return next(json_values(decode_text(parts[path], f"{name}, {path}"), f"{name}, {path}"))[1]

    check_cells(sum(part.count(b",") + part.count(b"{") for part in parts.values()), name)
    rows: list[TableRow] = []
    for path in sorted(parts):
        try:
            if es := _ES_PHRASES.fullmatch(path):
                rows += _phrases(load(f"{es[1]}.json"), load(path), f"{name}, {path}")
            elif cx := _CX_PHRASES.fullmatch(path):
                phrases = load(path).get("trainingphrases", ())
                rows += _phrases(load(f"{cx[1]}/{cx[2]}.json"), phrases, f"{name}, {path}")
        except (AttributeError, LookupError, StopIteration, TypeError) as error:
            raise DataError(
                f"{name}, {path} is damaged ({error!r:.100}). Export the agent again."
            ) from None
    if not rows and not any(path.endswith("agent.json") for path in parts):
        paths = "\n".join(parts)
        raise next(_not_read(name, *o[1:]) for o in _OTHER_ARCHIVES if re.search(o[0], paths, re.M))
    return rows


def _phrases(intent: Any, phrases: Any, where: str) -> Iterator[TableRow]:
    """A fallback intent's phrases are negative examples, for which no route fits."""
    fallback = intent.get("fallbackintent") or intent.get("isfallback")
    label = "" if fallback else json_cell(intent.get("displayname") or intent["name"])
    for number, phrase in enumerate(phrases, 1):
        text = "".join(part.get("text", "") for part in phrase.get("parts") or phrase["data"])
        if text.strip() and not phrase.get("istemplate"):  # A template is a pattern, not a request.
            yield TableRow(f"{where}, phrase {number}", [text, label])
