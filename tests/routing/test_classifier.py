import itertools
import random
from types import SimpleNamespace

import pytest

from rath.errors import ConfigError, DataError
from rath.examples.hr_desk.routes import EXAMPLES as HR
from rath.routing import Classifier
from tests.support.hashing_encoder import HashingEncoder

TOPICS = {
    "billing": ["refund", "invoice", "charge", "payment", "card"],
    "tech": ["crash", "error", "install", "login", "bug"],
    None: ["weather", "joke", "poem", "football", "recipe"],
}
EXAMPLES = [(f"{a} {b}", k) for k, words in TOPICS.items() for a in words for b in words if a < b]


def fit(examples):
    return Classifier.fit(examples, encoder=HashingEncoder())


@pytest.mark.parametrize("label", TOPICS)
def test_clear_request_gets_its_label_with_confidence(label):
    guess = fit(iter(EXAMPLES)).predict(" ".join(TOPICS[label][:3]))
    assert guess.label == label
    assert 0.9 < guess.confidence < 1
    assert sorted(guess.shortlist) == ["billing", "tech"]
    assert label in (None, guess.shortlist[0])


def test_torn_and_blank_requests_get_little_confidence():
    assert fit(EXAMPLES).predict("refund crash").confidence < 0.6
    guess = fit(EXAMPLES).predict(" ")
    assert (guess.label, guess.confidence) == (None, 0)


def test_with_traffic_the_confidence_is_the_share_of_right_guesses():
    rng = random.Random(0)

    def draw():
        topic = rng.choice(["billing", "tech"])
        text = " ".join([*rng.sample(TOPICS[topic], 3), f"n{rng.random()}"])
        return text, topic if rng.random() < 0.5 else rng.choice(["billing", "tech"])

    traffic = [draw() for _ in range(400)]
    classifier = Classifier.fit([], traffic=traffic, encoder=HashingEncoder())
    guesses = [(classifier.predict(text), label) for text, label in (draw() for _ in range(400))]
    right = sum(guess.label == label for guess, label in guesses) / 400
    assert sum(guess.confidence for guess, _ in guesses) / 400 == pytest.approx(right, abs=0.06)


@pytest.mark.parametrize("nones", [True, False])
@pytest.mark.parametrize("text", ["zebra quartz violin", "refund zebra quartz violin oboe moss"])
def test_request_unlike_any_example_gets_little_confidence(nones, text):
    assert fit([e for e in EXAMPLES if nones or e[1]]).predict(text).confidence < 0.3


def test_repeats_and_blank_labels_change_nothing():
    untidy = [(text.upper(), f"{label} " if label else "") for text, label in EXAMPLES * 3]
    assert fit(untidy).labels == ("billing", "tech")
    assert fit(untidy).predict("refund bug") == fit(EXAMPLES).predict("refund bug")


def test_one_example_a_route_gives_the_nearest_without_confidence():
    guess = fit([(f"word{n}", f"route{n}") for n in range(8)]).predict("word6")
    assert guess.label == guess.shortlist[0] == "route6"
    assert len(guess.shortlist) == 5
    assert guess.confidence < 0.5


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([], "nothing to tell apart"),
        ([("a", "x"), ("b", "x")], "nothing to tell apart"),
        ("examples.csv", "not a str. For a file, .*read_examples"),
        ({"x": ["a"]}, "not a dict"),
        ([("a", "x"), "ab"], "Example 2 is not a pair"),
        ([("a", "x", "y")], "Example 1 is not a pair"),
        ([(" ", "x")], "Example 1 needs a text"),
        ([("a", float("nan"))], "Example 1 needs a label"),
        (((str(n), "x") for n in itertools.count()), "over 100,000"),
        ([("a", str(n)) for n in range(1001)], "over 1,000 routes"),
        ([{"text": "a", "label": "x"}], "Example 1 is not a pair"),
    ],
)
def test_bad_examples_are_a_data_error(examples, message):
    with pytest.raises(DataError, match=message):
        fit(examples)


@pytest.mark.parametrize(
    "encoder",
    [
        None,
        "",
        HashingEncoder,
        SimpleNamespace(embed=lambda texts: [[1.0]]),
        SimpleNamespace(embed=lambda texts: [[1.0] * len(text) for text in texts]),
        SimpleNamespace(embed=lambda texts: [[] for _ in texts]),
    ],
)
def test_bad_encoder_is_a_config_error(encoder):
    with pytest.raises(ConfigError, match="encoder must"):
        Classifier.fit(EXAMPLES, encoder=encoder)


def test_repr_shows_the_routes():
    assert repr(fit(EXAMPLES)) == "<Classifier of ('billing', 'tech')>"


def noisy(rng, count):
    """Requests of which those that mix two topics are labelled by a coin."""
    for _ in range(count):
        topics = rng.choices(["billing", "tech"], k=2)
        words = [word for topic in topics for word in rng.sample(TOPICS[topic], 2)]
        yield " ".join([*words, f"n{rng.random()}"]), rng.choice(topics)


def test_threshold_gives_the_accuracy_on_new_requests():
    rng = random.Random(0)
    classifier = fit(noisy(rng, 600))
    guesses = [(classifier.predict(text), label) for text, label in noisy(rng, 600)]
    least = classifier.threshold(accuracy=0.95)
    kept = [guess.label == label for guess, label in guesses if guess.confidence >= least]
    assert len(kept) > 240
    assert sum(kept) / len(kept) >= 0.95
    assert 0.6 <= classifier.threshold(0.6) < classifier.threshold(0.9) < least


def test_threshold_that_too_few_examples_cannot_show_lets_nothing_through():
    classifier = fit(EXAMPLES)
    assert classifier.predict("refund invoice").confidence < classifier.threshold(0.99) == 1
    assert classifier.threshold(0.9) < 1


@pytest.mark.parametrize("accuracy", [0, 97, float("nan"), "0.97", None, True])
def test_threshold_refuses_what_is_no_share(accuracy):
    with pytest.raises(ConfigError, match="accuracy is a share"):
        fit(EXAMPLES).threshold(accuracy)


def test_route_name_counts_as_an_example():
    classifier = fit([("a b", "lostCard"), ("a c", "lostCard"), ("d", "pin_reset"), ("e", "x")])
    assert classifier.predict("reset my pin").label == "pin_reset"


def test_sampled_fit_agrees_with_the_exact_one_and_keeps_a_rare_route(monkeypatch):
    examples = [*noisy(random.Random(0), 600), *((f"joke poem {n}", "fun") for n in range(4))]
    exact = fit(examples)
    monkeypatch.setattr("rath.routing.classifier.kernel._MAX_CENTRES", 150)
    monkeypatch.setattr("rath.routing.classifier.kernel._CHUNK", 250)
    sampled = fit(examples)
    assert sampled.predict("joke poem").label == "fun"
    for text in ("refund invoice card charge", "crash bug login error"):
        assert sampled.predict(text).label == exact.predict(text).label
        assert sampled.predict(text).confidence > 0.85
    assert sampled.predict("refund card crash bug").confidence < 0.7


@pytest.mark.parametrize("other", ["tech", None])
def test_two_examples_are_enough(other):
    classifier = fit([("refund", "billing"), ("crash", other)])
    assert [classifier.predict(text).label for text in ("refund", "crash")] == ["billing", other]


@pytest.mark.real
def test_default_encoder_routes_by_meaning_and_is_found_again(tmp_path):
    classifier = Classifier.fit(EXAMPLES)
    assert classifier.predict("I want my money back").label == "billing"
    assert classifier.predict("the app freezes on startup").label == "tech"
    classifier.save(tmp_path / "c")
    assert Classifier.load(tmp_path / "c").predict("hello") == classifier.predict("hello")
    with pytest.raises(ConfigError, match="other vectors"):
        Classifier.load(tmp_path / "c", encoder="Xenova/all-MiniLM-L6-v2")


FOREIGN = ["请取消我的订单", "Отмените мой заказ", "Wann habt ihr geöffnet?", "Hol van a csomagom?"]


@pytest.mark.real
def test_a_language_that_the_encoder_cannot_read_is_not_dropped_as_none():
    noise = [(text, None) for text in ("asdf", "qwrt zz", "kya hai", "hmm", "xx yy", "jaldi karo")]
    for classifier in (Classifier.fit(HR), Classifier.fit(HR, traffic=noise)):
        assert max(classifier.predict(text).confidence for text in FOREIGN) < 0.05
        assert classifier.predict("How many vacation days do I have left?").confidence > 0.8


@pytest.mark.real
def test_examples_in_another_language_keep_their_confidence():
    forms = ("Ich möchte {}", "Wie kann ich {}?", "Bitte {}", "Kann ich heute {}?", "Jetzt {}")
    topics = {"meine Bestellung stornieren": "cancel", "mein Passwort ändern": "password"}
    classifier = Classifier.fit([(f.format(t), k) for t, k in topics.items() for f in forms])
    guess = classifier.predict("Ich will mein Passwort ändern")
    assert (guess.label, guess.confidence > 0.8) == ("password", True)


@pytest.mark.real
def test_text_that_the_encoder_cut_gets_little_confidence():
    classifier, text = Classifier.fit(HR), "How many vacation days do I have left? "
    assert classifier.predict(text * 2).confidence > 0.5
    assert classifier.predict(text * 40 + "Never mind, what is the dress code?").confidence <= 0.05
