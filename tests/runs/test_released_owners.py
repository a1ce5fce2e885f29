"""The conversations, memories and traffic of a release must open. Mend the code, not the files."""

import json

import pytest

import rath
from rath.routing import Classifier
from tests.support import released_owners as made
from tests.support.hashing_encoder import HashingEncoder


@pytest.fixture(params=sorted(path.parent.name for path in made.FOLDER.glob("*/owners.db")))
def folder(request):
    return made.FOLDER / request.param


@pytest.fixture
def facts(folder):
    return json.loads((folder / "owners.json").read_text())


@pytest.fixture
def store(folder, open_copy):
    with open_copy(folder / "owners.db") as store:
        yield store


def test_conversations_usage_memories_and_traffic_are_as_they_were(store, facts):
    assert made.contents(store) == facts["contents"]


def test_a_conversation_goes_on(store):
    owner = made.OWNERS[0]
    before = store.conversation("help", owner=owner).to_messages()
    run = rath.Runner(made.desk([]), store=store).run("Thanks.", conversation="help", owner=owner)
    assert run.session.to_messages()[:-2] == before


@pytest.mark.parametrize("id", made.WAITING)
def test_a_waiting_run_finishes_and_repeats_nothing(store, facts, id):
    assert facts["resumed"][id]["status"] == "done"
    assert made.finish(store, id) == facts["resumed"][id]


def test_a_classifier_that_learnt_from_traffic_guesses_as_it_did(folder, facts):
    classifier = Classifier.load(folder / "traffic.rath", encoder=HashingEncoder())
    expected = [[label, pytest.approx(sure, abs=1e-4)] for label, sure in facts["guesses"]]
    assert made.guesses(classifier) == expected
