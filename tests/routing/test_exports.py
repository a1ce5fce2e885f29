"""Example files from other tools. The records are made up."""

import gzip
import json
import random
from contextlib import suppress

import pytest

from rath.errors import DataError
from rath.routing import read_examples
from tests.support.example_files import zipped
from tests.support.mutations import mutated

PAIRS = [("I paid twice", "billing"), ("Refund 5 euros", "billing"), ("Sing a song", None)]
RASA = """\
version: "3.1"
nlu:
- intent: billing
  examples: |
    - I paid [twice](count:2)

    - Refund [5]{"entity": "sum"} [euros][{"entity": "unit"}, {"entity": "money"}]
- synonym: euros
  examples: |
    - EUR
- intent: out_of_scope
  metadata: {mood: calm}
  examples:
  - text: |
      Sing a [song](music)
    metadata: {mood: odd}
stories:
- story: pay
  steps:
  - intent: billing
"""


def phrases(key, *texts):
    return [{key: [{"text": part} for part in text.split("|")]} for text in texts]


def archive(files):
    return zipped({name: json.dumps(content) for name, content in files.items()})


BILLING = "I paid |twice", "Refund |5| euros"
TEMPLATE = {"data": [{"text": "Refund @sys.number:sum"}], "isTemplate": True}
ES = {
    "agent.json": {"language": "en"},
    "entities/unit_entries_en.json": [{"value": "euros"}],
    "intents/bill_.json": {"name": "billing", "fallbackIntent": False},
    "intents/bill__usersays_en.json": [*phrases("data", BILLING[0]), TEMPLATE],
    "intents/bill__usersays_pt-br.json": phrases("data", BILLING[1]),
    "intents/other.json": {"name": "Default Fallback Intent", "fallbackIntent": True},
    "intents/other_usersays_en.json": phrases("data", "Sing a song"),
    "intents/welcome.json": {"name": "welcome"},
}
CX = {
    "agent.json": {"defaultLanguageCode": "en"},
    "intents/bill/bill.json": {"name": "1f0c", "displayName": "billing"},
    "intents/bill/trainingPhrases/en.json": {"trainingPhrases": phrases("parts", *BILLING)},
    "intents/no/no.json": {"displayName": "Default Negative Intent", "isFallback": True},
    "intents/no/trainingPhrases/en.json": {"trainingPhrases": phrases("parts", "Sing a song")},
}
COMMON = [{"text": text, "intent": label or "out_of_scope"} for text, label in PAIRS]
SAME = {
    "Rasa": RASA,
    "Rasa from Notepad": RASA.replace("\n", "\r\n").encode("utf-16"),
    "Rasa retrieval intent": RASA.replace("intent: billing\n  ex", "intent: billing/cards\n  ex"),
    "Rasa JSON": json.dumps({"rasa_nlu_data": {"common_examples": [*COMMON, {"text": "EUR"}]}}),
    "Dialogflow ES": archive(ES),
    "Dialogflow CX": archive(CX),
    "Dialogflow, zipped again on a Mac": archive(
        {f"bot/{name}": content for name, content in ES.items()}
        | {"__MACOSX/bot/intents/._other_usersays_en.json": 0}
    ),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "data"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_examples(path, **options)

    return read


@pytest.mark.parametrize("form", SAME)
def test_export_gives_its_requests_without_markup(read, form):
    assert read(SAME[form]) == PAIRS


def test_one_downloaded_intent_is_read(read):
    assert read(json.dumps({"name": "billing", "userSays": phrases("data", *BILLING)})) == PAIRS[:2]


def test_examples_know_their_place(read):
    assert [e.where for e in read(RASA)] == ["data, line 5", "data, line 7", "data, line 14"]
    assert read(archive(CX))[1].where == "data, intents/bill/trainingPhrases/en.json, phrase 2"


def test_yaml_changes_neither_names_nor_plain_brackets(read):
    content = "nlu:\n- intent: no\n  examples: |\n    - a: [b] #c\n- intent: 007\n  examples: [on]"
    assert read(content) == [("a: [b] #c", "no"), ("on", "007")]


LUIS = {"luis_schema_version": "7.0.0", "intents": [{"name": "billing"}], "utterances": COMMON}
REFUSED = [
    (json.dumps(LUIS), "a LUIS export.*'utterances'"),
    ("> notes\n\n# billing\n- I paid twice\n", "a LUIS .lu file"),
    (json.dumps({"projectFileVersion": "1", "assets": {"utterances": COMMON}}), "Azure CLU"),
    (json.dumps({"intents": [{"intent": "a"}], "dialog_nodes": []}), "Watson Assistant"),
    (json.dumps({"interactionModel": {"languageModel": {}}}), "Alexa"),
    (archive({"Bot/BotLocales/en_US/BotLocale.json": {}}), "Amazon Lex"),
    (archive({"app/utterances/utterances-1.json": {}}), "Wit.ai"),
    ('{"messages": [{"role": "user", "content": "Hi"}]}\n' * 2, "chat messages"),
    ("## intent:billing\n- I paid twice\n", "Rasa's old Markdown"),
    (RASA[RASA.index("stories") :], "Rasa data with no nlu key"),
    ("Intent Display Name,Language,Phrase\nbilling,en,Hi\n,,Ho\n", "Dialogflow CX's CSV"),
    (json.dumps([TEMPLATE]), "one file of a Dialogflow export"),
    (zipped({"content.xml": "<a/>"}), "OpenDocument"),
    (zipped({"word/document.xml": "<a/>"}), "Word or PowerPoint"),
    (zipped({"dev.csv": "text,label"}), "a zip file, but no workbook"),
    (gzip.compress(b"text,label"), "gzip"),
    (b"PAR1\x15\x04", "Parquet"),
    (b"%PDF-1.7", "a PDF"),
    ("<?xml version='1.0'?><a/>", "XML or HTML"),
    (RASA.replace("  metadata: {mood: calm}", "\tmetadata:"), "line 12 is not valid YAML"),
    (RASA.replace("    - I paid", "    I paid"), "line 5: put `- ` examples"),
    (RASA.replace("examples: |", "examples: >", 1), "line 5: put `- ` examples"),
    (RASA.replace("examples: |", "example: |", 1), "line 3: Rasa has examples here"),
    (RASA + "nlu: []", "a key is given twice"),
    ("nlu:\n" + "- " * 5000, "not valid YAML"),
    ("nlu: []", "no examples"),
    (archive({name: ES[name] for name in ES if name != "intents/other.json"}), "other_.* damaged"),
    ('{"rasa_nlu_data": {"common_examples": [7]}}', "a damaged export"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[m for _, m in REFUSED])
def test_what_is_not_read_is_named(read, content, message):
    with pytest.raises(DataError, match=f"^data.*{message}"):
        read(content)


def test_luis_is_refused_whatever_the_options_and_its_advice_works(read):
    with pytest.raises(DataError, match="LUIS"):
        read(json.dumps(LUIS), text_column=1, label_column=2)
    assert read(json.dumps(LUIS["utterances"])) == PAIRS


@pytest.mark.parametrize("form", ["Rasa", "Rasa JSON", "Dialogflow ES", "Dialogflow CX"])
def test_damaged_export_is_read_or_refused(read, form):
    rng, words = random.Random(0), [*b'[] {} null 7 "" "\\ud800" &a *a - : |'.split(), b"\n"]
    for _ in range(100):
        if files := {"Dialogflow ES": ES, "Dialogflow CX": CX}.get(form):
            parts = {name: json.dumps(content).encode() for name, content in files.items()}
            name = rng.choice([*parts])
            content = zipped(parts | {name: mutated(rng, parts[name], words)})
        else:
            content = mutated(rng, SAME[form].encode(), words)
        with suppress(DataError):
            assert all(text.strip().encode() and label != "" for text, label in read(content))
