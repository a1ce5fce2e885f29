"""What each release wrote must mean the same to every later one. Its content is made up.

`python -m tests.routing.test_released VERSION` adds a folder, which then never changes.
"""

import json
import sys
from pathlib import Path

import pytest

from rath import Usage
from rath.routing import Classifier, Report, Result
from tests.support.hashing_encoder import HashingEncoder

FOLDER = Path(__file__).with_name("released")
RELEASES = sorted(FOLDER.glob("*/"))
EXAMPLES = [
    *((text, "billing") for text in ("refund my payment", "refund my invoice", "invoice payment")),
    *((text, "café") for text in ("order a coffee", "order a cake", "coffee and cake")),
    *((text, None) for text in ("tell me a joke", "tell me a story")),
]
REQUESTS = ["I want a refund", "one coffee please", "tell a joke"]
ENCODERS = {"own.rath": {"encoder": HashingEncoder()}, "default.rath": {}}
REPORT = Report(
    "desk",
    ("billing", "café"),
    (
        Result("my bill", "billing", "billing", 0.75, False, 0.25, Usage(), in_training=True),
        Result("a joke", None, "café", 0.5, True, 0.5, Usage(10, 2, 4, 1, 0.125)),
        Result("a cake", "café", None, None, True, 1.0, Usage(), error="It is down."),
    ),
    2,
)


def behaviour(classifier):
    guesses = [(guess.label, guess.confidence) for guess in map(classifier.predict, REQUESTS)]
    facts = {"labels": classifier.labels, "threshold": classifier.threshold(0.7)}
    return json.dumps(facts | dict(zip(REQUESTS, guesses, strict=True)))


def assert_holds(new, old, tolerance):
    """All of the old JSON value is in the new one, whose objects may have more keys."""
    if isinstance(old, dict):
        # Release 0.1.0 gave no cost for work that made no request.
        free = {"cost": 0.0} if old.get("input_tokens") == 0 and "cost" in old else {}
        for key, value in (old | free).items():
            assert_holds(new[key], value, tolerance)
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair, tolerance)
    else:
        assert new == (pytest.approx(old, abs=tolerance) if isinstance(old, float) else old)


@pytest.mark.parametrize(
    ("name", "tolerance"),
    # The default encoder's 8-bit arithmetic differs a little between processors.
    [("own.rath", 1e-4), pytest.param("default.rath", 0.05, marks=pytest.mark.real)],
)
def test_saved_classifier_opens_and_guesses_as_it_did(name, tolerance):
    assert RELEASES
    for path in (release / name for release in RELEASES):
        now = behaviour(Classifier.load(path, **ENCODERS[name]))
        assert_holds(json.loads(now), json.loads(path.with_suffix(".json").read_text()), tolerance)


def test_saved_classifier_is_the_same_when_it_is_saved_again(tmp_path):
    old = Classifier.load(RELEASES[0] / "own.rath", encoder=HashingEncoder())
    old.save(tmp_path / "new")
    assert behaviour(Classifier.load(tmp_path / "new", encoder=HashingEncoder())) == behaviour(old)


def test_report_keeps_every_key_of_its_json():
    assert RELEASES
    for path in (release / "report.json" for release in RELEASES):
        assert_holds(json.loads(REPORT.to_json()), json.loads(path.read_text()), 1e-9)
        assert Report.from_json(path.read_bytes()) == REPORT


if __name__ == "__main__":
    (release := FOLDER / sys.argv[1]).mkdir(parents=True)
    (release / "report.json").write_text(REPORT.to_json() + "\n")
    for name, options in ENCODERS.items():
        (classifier := Classifier.fit(EXAMPLES, **options)).save(release / name)
        (release / name).with_suffix(".json").write_text(behaviour(classifier) + "\n")
