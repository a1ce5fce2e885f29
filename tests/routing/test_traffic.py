import pickle
import random

import pytest

from rath import DataError, Session
from rath.routing import Classifier, Conversation, TrafficExample, evaluate
from tests.support.hashing_encoder import HashingEncoder

TOPICS = {
    "billing": ["refund", "invoice", "charge", "payment", "card"],
    "tech": ["crash", "error", "install", "login", "bug"],
}
EXAMPLES = [(f"{a} {b}", k) for k, words in TOPICS.items() for a in words for b in words if a < b]


def fit(traffic, examples=EXAMPLES):
    return Classifier.fit(examples, traffic=traffic, encoder=HashingEncoder())


def requests(count, seed=0):
    """Requests of which those that mix two topics are labelled by a coin."""
    rng = random.Random(seed)
    for _ in range(count):
        topics = rng.choices(list(TOPICS), k=2)
        words = [word for topic in topics for word in rng.sample(TOPICS[topic], 2)]
        yield " ".join([*words, f"n{rng.randrange(10**9)}"]), rng.choice(topics)


def test_traffic_teaches_new_words_new_routes_and_none():
    new = {"my bill is high": "Billing", "buy more seats": "sales", "good morning": None}
    classifier = fit([(f"{text} {n}", label) for text, label in new.items() for n in range(6)])
    assert classifier.labels == ("billing", "tech", "sales")
    guesses = [classifier.predict(text) for text in new]
    assert [guess.label for guess in guesses] == ["billing", "sales", None]
    assert min(guess.confidence for guess in guesses) > 0.8 > fit([]).predict("my bill").confidence
    assert classifier.predict("zebra quartz").confidence < 0.3


def test_threshold_holds_on_new_traffic_and_takes_enough_of_it():
    classifier = fit(requests(600))
    least = classifier.threshold(0.95)
    guesses = [(classifier.predict(text), label) for text, label in requests(600, seed=1)]
    kept = [guess.label == label for guess, label in guesses if guess.confidence >= least]
    assert len(kept) > 240
    assert sum(kept) / len(kept) >= 0.94
    assert fit(requests(15)).threshold(0.95) == 1


def test_threshold_counts_a_sampled_request_as_all_that_it_stands_for():
    def threshold(weight):
        pairs = list(requests(600))
        mixed = [all(set(text.split()) & set(w) for w in TOPICS.values()) for text, _ in pairs]
        weights = [weight if is_mixed else 1 for is_mixed in mixed]
        traffic = [TrafficExample(*p, weight=w) for p, w in zip(pairs, weights, strict=True)]
        return fit(traffic).threshold(0.85)

    assert threshold(0.1) < threshold(1) < threshold(10)


def test_repeats_of_one_request_do_not_make_a_threshold():
    assert fit([("refund invoice card", "billing")] * 500).threshold(0.9) == 1


@pytest.mark.parametrize("label", ["tech", None])
@pytest.mark.parametrize("centres", [3500, 20])
def test_a_correction_outranks_the_model_and_the_examples(label, centres, monkeypatch, tmp_path):
    monkeypatch.setattr("rath.routing.classifier.kernel._MAX_CENTRES", centres)
    text = "card refund"
    by_model = [(text, "billing")] * 5 + [(f"{text} {n}", "billing") for n in range(5)]
    earlier = TrafficExample(text, "billing", source="correction")
    correction = TrafficExample("Card refund!", label, source="correction")
    assert fit([*by_model, ("Card refund!", label)]).predict(text).label == "billing"
    fit([earlier, correction, *by_model]).save(tmp_path / "c")
    classifier = Classifier.load(tmp_path / "c", encoder=HashingEncoder())
    assert (classifier.predict(text).label, classifier.predict(text).confidence > 0.99) == (
        label,
        True,
    )
    assert classifier.predict("refund, card").label == label


def dialogues(count, seed):
    """Here "and also" changes the subject, although it looks like a follow-up."""
    rng = random.Random(seed)
    for _ in range(count):
        first, second = rng.sample(list(TOPICS), 2)
        turns = [(" ".join(rng.sample(TOPICS[first], 2)), first)]
        turns += [(f"yes {rng.random()}", first), ("and also that", second), ("fine", second)]
        yield Conversation([(text, route, f"Noted {rng.random()}.") for text, route in turns])


def turns(conversations):
    for conversation in conversations:
        session = Session()
        for text, route, answer in conversation.turns:
            session = session.user(text)
            yield session, route
            session = session.assistant(answer, author=route)


def test_conversations_teach_when_to_switch_and_a_file_keeps_that(tmp_path):
    assert evaluate(fit([]), dialogues(10, seed=1)).accuracy == 0.5
    classifier = fit(turns(dialogues(30, seed=0)))
    assert evaluate(classifier, dialogues(10, seed=1)).accuracy == 1
    classifier.save(tmp_path / "c")
    loaded = Classifier.load(tmp_path / "c", encoder=HashingEncoder())
    assert loaded.threshold(0.9) == classifier.threshold(0.9) < 1
    for session, _ in turns(dialogues(1, seed=2)):
        assert loaded.predict(session) == classifier.predict(session)


def test_a_follow_up_is_no_example_of_its_route():
    asked = Session().user("refund").assistant("Sure?", author="billing")
    classifier = fit([(asked.user(f"yes please {n}"), "billing") for n in range(20)])
    assert classifier.predict("yes please").confidence < 0.3
    other = Session().user("crash").assistant("Sure?", author="tech")
    assert classifier.predict(other.user("yes please")).label == "tech"


@pytest.mark.parametrize(
    ("traffic", "message"),
    [
        ("traffic.csv", "not a str"),
        ([("a", "x"), "ab"], "Traffic item 2 is not a pair"),
        ([(7, "x")], "Traffic item 1 needs one request"),
        ([(" ", "x")], "not blank"),
        ([("a", 7)], "a route's name or None"),
        ([(Session().user("a").assistant("b"), "x")], "ends with the user's turn"),
        ([(Session().user("a").assistant("b").user("c"), "x")], "who gave its last answer"),
    ],
)
def test_bad_traffic_is_a_data_error(traffic, message):
    with pytest.raises(DataError, match=message):
        fit(traffic)


@pytest.mark.parametrize("facts", [{"weight": 0}, {"weight": float("nan")}, {"source": "guess"}])
def test_a_bad_weight_or_source_is_a_data_error(facts):
    with pytest.raises(DataError, match=next(iter(facts))):
        TrafficExample("a", "x", **facts)


def test_an_item_is_a_pair_that_keeps_its_facts_in_a_pickle():
    item = pickle.loads(pickle.dumps(TrafficExample("a", "x", source="audit", weight=20)))
    assert (item, item.source, item.weight) == (("a", "x"), "audit", 20)
