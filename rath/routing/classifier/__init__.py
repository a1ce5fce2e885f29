"""A route for a request, learnt from labelled examples."""

from __future__ import annotations

import os
import re
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from rath._base.extras import needs_extra
from rath.encoders.endpoint import EndpointEncoder
from rath.encoders.onnx import OnnxEncoder, load_encoder, unit_vectors
from rath.errors import ConfigError, DataError
from rath.llm.encoder import Encoder
from rath.llm.provider import Provider
from rath.routing.examples import Example, Names, as_examples

if TYPE_CHECKING:
    from rath.routing.classifier.ridge import Floats
    from rath.routing.classifier.saved import Saved

ROUTING_ENCODER = "sentence-transformers/all-MiniLM-L12-v2"

SHORTLIST = 5
_MAX_EXAMPLES, _MAX_ROUTES = 100_000, 1000
_PROBE = "Where is the parcel that I ordered last week?"  # Saved files hold its vector.


@attrs.frozen
class Guess:
    """What a classifier makes of a request.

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
    """Picks a route with no language model. Make one with `fit` or `load`; threads can share it."""

    _encoder: Encoder = attrs.field(alias="_encoder")
    _saved: Saved = attrs.field(alias="_saved")
    _places: Mapping[str | None, str] = attrs.field(alias="_places")  # Each label's first example.

    def __repr__(self) -> str:
        return f"<Classifier of {reprlib.repr(self.labels)}>"

    @property
    def encoder(self) -> Encoder:
        """What turns its requests into vectors."""
        return self._encoder

    @property
    def labels(self) -> tuple[str, ...]:
        """The routes, in the order that the examples first name them."""
        return self._saved.labels

    @classmethod
    def fit(
        cls,
        examples: Iterable[tuple[str, str | None]],
        *,
        encoder: str | os.PathLike[str] | Provider | Encoder = ROUTING_ENCODER,
    ) -> Classifier:
        """Learn from examples: 5 to 20 for each route is a good start.

        Args:
            examples: Pairs of a request and its route. `None` or `""` marks a request that fits
                no route; without any of those, every guess names a route. A route's name counts
                as one more example of it.
            encoder: A Hugging Face id, a folder, a `Provider` of embeddings, or an `Encoder`.

        Raises:
            DataError: An example is malformed, there are too many, or nothing to tell apart.
            ConfigError: The `routing` extra is missing, or the encoder cannot be had.
            ProviderError: The embeddings endpoint failed.
        """
        pairs = _checked(examples)
        with needs_extra("routing", "Classifier"):
            from rath.routing.classifier.ridge import Ridge
            from rath.routing.classifier.saved import Saved
        encoder = _resolved(encoder)
        places = {example.label: example.where for example in reversed(pairs)}
        labels = tuple(dict.fromkeys(label for _, label in pairs if label is not None))
        columns = {label: column for column, label in enumerate((*labels, None))}
        rows = [*pairs, *_names(labels, pairs)]
        vectors = vectors_of(encoder, [*(text for text, _ in rows), _PROBE])
        classes = [columns[label] for _, label in rows]
        model = Ridge.fit(vectors[:-1], classes, routes=len(labels), examples=len(pairs))
        local = isinstance(encoder, OnnxEncoder)
        saved = Saved(labels, _name(encoder), local, vectors[-1].copy(), model)
        return cls(encoder, saved, places)

    def predict(self, text: str) -> Guess:
        """The likeliest route for a request. A blank one gets no route and no confidence."""
        if not isinstance(text, str):
            raise DataError(f"predict takes one request as a string, not {type(text).__name__}.")
        if not text.strip():
            return Guess(None, 0.0, self.labels[:SHORTLIST])
        chosen, chances = self._saved.model.guess(vectors_of(self._encoder, [text]))
        ranked = sorted(range(len(self.labels)), key=lambda n: (n != chosen, -chances[n]))
        shortlist = tuple(self.labels[n] for n in ranked[:SHORTLIST])
        return Guess((*self.labels, None)[chosen], chances[chosen], shortlist)

    def threshold(self, accuracy: float = 0.97) -> float:
        """The `min_confidence` at which this share of the guesses that reach it are right.

        It is estimated from the examples, each left out in turn, so it holds for requests like
        them. It is 1, which no guess reaches, if they are too few or too mixed to show as much.

        Raises:
            ConfigError: `accuracy` is not above 0 and at most 1.
        """
        if isinstance(accuracy, bool) or not isinstance(accuracy, Real) or not 0 < accuracy <= 1:
            raise ConfigError(f"accuracy is a share like 0.97, not {reprlib.repr(accuracy)}.")
        return self._saved.model.threshold(accuracy)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it to a file, which holds no example's text, and no key or URL.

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
        """Read what `save` wrote.

        Args:
            path: The file.
            encoder: By default, the Hugging Face id or folder that the file names. A `Provider`
                or an `Encoder` must be passed again: a file never decides where requests go.

        Raises:
            DataError: The file is missing, damaged, too large, or from a newer rath.
            ConfigError: The encoder cannot be had, or is not the one that it was fitted with.
            ProviderError: The embeddings endpoint failed.
        """
        with needs_extra("routing", "Classifier"):
            from rath.routing.classifier.saved import read
        saved = read(_path(path))
        fitted = f"{path} was fitted with the encoder {saved.encoder!r:.200}"
        if encoder is None and not saved.local:
            raise ConfigError(f"{fitted}. Pass it again: Classifier.load(path, encoder=...).")
        encoder = _resolved(saved.encoder if encoder is None else encoder)
        if not saved.matches(vectors_of(encoder, [_PROBE])[0]):
            raise ConfigError(
                f"{fitted}, and {_name(encoder)!r} now gives other vectors. "
                "Pass the same encoder, or fit again."
            )
        local = isinstance(encoder, OnnxEncoder)
        return cls(encoder, attrs.evolve(saved, encoder=_name(encoder), local=local), {})


def vectors_of(encoder: Encoder, texts: Sequence[str]) -> Floats:
    """The unit vectors that a classifier learns from and judges."""
    embed = encoder.features if isinstance(encoder, OnnxEncoder) else encoder.embed
    return unit_vectors(embed, texts)


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise DataError(f"A classifier's file needs a path, not {reprlib.repr(path)}.")
    return Path(path)


def _resolved(encoder: object) -> Encoder:
    if isinstance(encoder, Provider):
        return EndpointEncoder(encoder)
    if isinstance(encoder, str | os.PathLike) and (name := os.fspath(encoder)):
        if re.match("(openai|azure)/", name) and not Path(name).is_dir():
            raise ConfigError(f"For an embeddings endpoint, pass encoder=rath.Provider({name!r}).")
        return load_encoder(name)
    if isinstance(encoder, Encoder) and not isinstance(encoder, type):
        return encoder
    raise ConfigError(
        "encoder must be a Hugging Face id, a folder, a Provider, or an object with "
        f"embed(texts), not {'an empty name' if encoder == '' else type(encoder).__name__}."
    )


def _name(encoder: Encoder) -> str:
    if isinstance(encoder, EndpointEncoder):
        return str(encoder.provider.model)
    return encoder.name if isinstance(encoder, OnnxEncoder) else type(encoder).__name__


def _names(labels: Iterable[str], pairs: list[Example]) -> list[tuple[str, str]]:
    """Each route's name in words, such as "card arrival", unless an example says just that."""
    texts = {_plain(text) for text, _ in pairs}
    names = [(_plain(re.sub(r"[_-]|(?<=[a-z])(?=[A-Z])", " ", label)), label) for label in labels]
    return [(words, label) for words, label in names if words and words not in texts]


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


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
    return attrs.evolve(classifier, _saved=attrs.evolve(classifier._saved, labels=labels))


def _checked(examples: object) -> list[Example]:
    # A repeat would vouch for its twin when that is left out, and so inflate the confidence.
    pairs: dict[tuple[str, str | None], Example] = {}
    for example in as_examples(examples):
        text, label = example.text, example.label
        pairs.setdefault((_plain(text), label), example)
        if len(pairs) > _MAX_EXAMPLES:
            raise DataError(f"There are over {_MAX_EXAMPLES:,} examples. Fit a sample of them.")
    labels = {label for _, label in pairs}
    if len(labels - {None}) > _MAX_ROUTES:
        raise DataError(
            f"The examples name over {_MAX_ROUTES:,} routes. Check that each pair is (text, label)."
        )
    if len(labels) < 2:
        raise DataError(
            "There is nothing to tell apart. Give examples of two routes or more, "
            "or of one route and of requests that fit none (label None)."
        )
    return list(pairs.values())
