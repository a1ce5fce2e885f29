"""A classifier that routes requests, trained on labelled examples and on real traffic."""

from __future__ import annotations

import functools
import os
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from rath._base.extras import needs_extra
from rath.errors import ConfigError, DataError
from rath.llm.encoder import Encoder
from rath.llm.provider import Provider
from rath.routing.classifier.embedding import (
    Embeddings,
    is_cut,
    is_local,
    name_of,
    resolved,
    vectors_of,
)
from rath.routing.classifier.lessons import Lessons, fingerprint, gather
from rath.routing.conversation import (
    REPLAYED,
    Exchange,
    Turn,
    checked_request,
    exchange_of,
    turns_of,
)
from rath.routing.examples import Example, Names
from rath.session.session import Session

if TYPE_CHECKING:
    from rath.routing.classifier.cues import Cues
    from rath.routing.classifier.saved import Saved

ROUTING_ENCODER = "sentence-transformers/all-MiniLM-L12-v2"

SHORTLIST = 5
_TRUNCATED_FACTOR = 0.01  # Multiplies the confidence if the encoder truncated the text.
_CORRECTED = 1 - 1e-6  # The confidence for a corrected request. It passes any threshold below 1.
_PROBE = "Where is the parcel that I ordered last week?"  # Saved files hold its vector.


@attrs.frozen
class Guess:
    """A classifier's prediction for one request.

    Attributes:
        label: The route, or `None` if no route fits.
        confidence: The probability that `label` is right.
        shortlist: Up to five routes, the likeliest first. It never holds `None`.
    """

    label: str | None
    confidence: float
    shortlist: tuple[str, ...]


@attrs.frozen(eq=False, repr=False)
class Classifier:
    """Picks a route for a request without calling a language model.

    Create one with `fit` or `load`. It is safe to share between threads.
    """

    _encoder: Encoder = attrs.field(alias="_encoder")
    _saved: Saved = attrs.field(alias="_saved")
    _places: Mapping[str | None, str] = attrs.field(alias="_places")  # Each label's first example.
    _examples: Sequence[Example] | None = attrs.field(alias="_examples")  # `None` after `load`.

    def __repr__(self) -> str:
        return f"<Classifier of {reprlib.repr(self.labels)}>"

    @property
    def encoder(self) -> Encoder:
        """The encoder that embeds its requests."""
        return self._encoder

    @property
    def labels(self) -> tuple[str, ...]:
        """The routes, in the order that the examples first name them."""
        return self._saved.model.labels

    @classmethod
    def fit(
        cls,
        examples: Iterable[tuple[str, str | None]],
        *,
        traffic: Iterable[tuple[str | Session, str | None]] = (),
        encoder: str | os.PathLike[str] | Provider | Encoder = ROUTING_ENCODER,
        progress: bool = False,
    ) -> Classifier:
        """Train a classifier. Start with 5 to 20 examples for each route.

        Args:
            examples: Pairs of a request and its route. Use `None` or `""` for a request that fits
                no route. Without any such example, every prediction names a route. Each route's
                name is also used as an example of that route.
            traffic: Labelled requests from real use, oldest first, such as the result of
                `store.traffic`. They improve the routes, and calibrate the confidence and the
                threshold. A request is a string or a `Session`. A session must end with the user's
                turn, and its answers must have the routes' names as authors. Plain pairs are
                treated as a random sample.
            encoder: A Hugging Face id, a folder, a `Provider` of embeddings, or an `Encoder`.
            progress: Whether to show a bar if stderr is a terminal.

        Raises:
            DataError: An example is malformed, there are too many examples, or they have too few
                different labels.
            ConfigError: The `routing` extra is missing, or the encoder cannot be loaded.
            ProviderError: The embeddings endpoint failed.
        """
        lessons = gather(examples, traffic)
        with needs_extra("routing", "Classifier"):
            import numpy  # noqa: F401  Before an encoder is downloaded in vain.
        return fitted(lessons, Embeddings(resolved(encoder), progress=progress))

    def predict(self, text: str | Session) -> Guess:
        """Predict the most likely route. A blank request gets no route and a confidence of 0.

        For a `Session`, predict the route of its last user turn, given the conversation so far.
        """
        request = checked_request(text, "predict")
        if isinstance(request, str):
            return self._guess(request, None)
        now, *earlier = recent_turns(request, None, self.labels)
        return guess_after(self, now.request, earlier, self.labels)[0]

    def _guess(self, text: str, last: Exchange | None, certainty: float = 1.0) -> Guess:
        model, embed = self._saved.model, functools.partial(vectors_of, self._encoder)
        talking = last.route if last else None
        if not text.strip():  # There is no text, only an attachment.
            label, confidence, ranked = talking, certainty / 2 if last else 0.0, [*self.labels]
        elif last is None:
            label, confidence, ranked = model.first_turn(text, embed)
        else:
            label, confidence, ranked = model.later_turn(text, last, certainty, embed, self._cues)
        if is_cut(self._encoder, text):
            confidence *= _TRUNCATED_FACTOR
        if model.corrections and (key := fingerprint(text, last)) in model.corrections:
            label, confidence = (*self.labels, None)[model.corrections[key]], _CORRECTED
        routes = dict.fromkeys((label, talking, *ranked[:SHORTLIST]))
        return Guess(label, confidence, tuple(r for r in routes if r is not None)[:SHORTLIST])

    @functools.cached_property
    def _cues(self) -> Cues:
        from rath.routing.classifier.cues import Cues

        return Cues(functools.partial(vectors_of, self._encoder))

    def threshold(self, accuracy: float = 0.97) -> float:
        """Return the `min_confidence` that makes the accepted predictions this accurate.

        The threshold is estimated by leave-one-out cross-validation on the traffic, with a safety
        margin that shrinks as the traffic grows. Without traffic it is estimated from the examples,
        and is at least `accuracy`. If the data is too small or too inconsistent to show that
        accuracy, the result is 1, which no prediction reaches.

        Raises:
            ConfigError: `accuracy` is not above 0 and at most 1.
        """
        if isinstance(accuracy, bool) or not isinstance(accuracy, Real) or not 0 < accuracy <= 1:
            raise ConfigError(f"accuracy is a share like 0.97, not {reprlib.repr(accuracy)}.")
        return self._saved.model.threshold(accuracy)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the classifier to a file. The file contains no example text, API key or URL.

        Raises:
            DataError: The file cannot be written. An older one is then left as it was.
        """
        from rath.routing.classifier.saved import write

        write(_path(path), self._saved)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        encoder: str | os.PathLike[str] | Provider | Encoder | None = None,
    ) -> Classifier:
        """Load a classifier that `save` wrote.

        Args:
            path: The file.
            encoder: By default, the Hugging Face id or folder that the file names. If you fitted it
                with a `Provider` or an `Encoder`, pass that again. This way a file can never choose
                where requests are sent.

        Raises:
            DataError: The file is missing, damaged, too large, or from a newer rath.
            ConfigError: The encoder cannot be loaded, or is not the one that the classifier was
                fitted with.
            ProviderError: The embeddings endpoint failed.
        """
        with needs_extra("routing", "Classifier"):
            from rath.routing.classifier.saved import read
        saved = read(_path(path))
        origin = f"{path} was fitted with the encoder {saved.encoder!r:.200}"
        if encoder is None and not saved.local:
            raise ConfigError(f"{origin}. Pass it again: Classifier.load(path, encoder=...).")
        encoder = resolved(saved.encoder if encoder is None else encoder)
        if not saved.matches(vectors_of(encoder, [_PROBE])[0]):
            raise ConfigError(
                f"{origin}, and {name_of(encoder)!r} now gives other vectors. "
                "Pass the same encoder, or fit again."
            )
        saved = attrs.evolve(saved, encoder=name_of(encoder), local=is_local(encoder))
        return cls(encoder, saved, {}, None)


def fitted(lessons: Lessons, embeddings: Embeddings) -> Classifier:
    """The classifier for these lessons. Fits that share their `embeddings` embed each text once."""
    from rath.routing.classifier.cues import Cues
    from rath.routing.classifier.model import Model
    from rath.routing.classifier.saved import Saved

    encoder = embeddings.encoder
    embeddings.add([*(n.text for n in lessons.requests), *(t for t, _ in lessons.hints), _PROBE])
    model = Model.fit(lessons, embeddings.get, lambda: Cues(embeddings.get))
    saved = Saved(name_of(encoder), is_local(encoder), embeddings.get([_PROBE])[0], model)
    return Classifier(encoder, saved, lessons.places, lessons.examples)


def examples_of(classifier: Classifier) -> Sequence[Example] | None:
    """The examples that it was fitted with, or `None` if it was loaded from a file."""
    return classifier._examples


def recent_turns(session: Session, router: str | None, names: Collection[str]) -> list[Turn]:
    """Return the user's latest turn, followed by the last few turns that got a response."""
    turns = turns_of(session, router, names)
    now = next(turns, Turn("", "", None, ()))
    return [now, *islice((turn for turn in turns if turn.taken_up), REPLAYED)]


def guess_after(
    classifier: Classifier, text: str, earlier: Sequence[Turn], names: Collection[str]
) -> tuple[Guess, Exchange | None]:
    """Predict a turn that follows `earlier`. Also return the exchange used as its context.

    An imported turn has no recorded route, so its route is predicted too.
    """
    if earlier and earlier[0].imported:
        before, _ = guess_after(classifier, earlier[0].request, earlier[1:], names)
        guessed = Exchange(before.label, earlier[0].request, earlier[0].answer)
        return classifier._guess(text, guessed, before.confidence), guessed
    last = exchange_of(earlier[0], names) if earlier else None
    return classifier._guess(text, last) if last else classifier.predict(text), last


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise DataError(f"A classifier's file needs a path, not {reprlib.repr(path)}.")
    return Path(path)


def with_names(classifier: Classifier, names: Collection[str]) -> Classifier:
    """The classifier with its labels spelt as these names, or an error that names a label's row."""
    routes = Names(names)
    spelt = {label: routes.match(label) or label for label in classifier.labels}
    labels = tuple(spelt.values())
    strays = [
        label
        for label, name in spelt.items()
        if name not in names or (name != label and labels.count(name) > 1)
    ]
    if strays:
        places = getattr(classifier, "_places", {})  # A test's stand-in has none.
        complaint = routes.complaint(strays[0], places.get(strays[0], "The classifier"))
        others = f" These labels are not either: {strays[1:]!r:.300}." if strays[1:] else ""
        raise ConfigError(
            f"{complaint}{others} The router has {list(names)!r:.300}. Add the missing workflows, "
            "or correct the examples (with None if no route fits) and fit again."
        )
    model = attrs.evolve(classifier._saved.model, labels=labels)
    return attrs.evolve(classifier, _saved=attrs.evolve(classifier._saved, model=model))
