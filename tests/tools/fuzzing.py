"""Seeded junk. `FUZZ_SCALE=100` runs a hundred times as many inputs."""

import copy
import json
import os
import random

SCALE = int(os.environ.get("FUZZ_SCALE", "1"))
# As JSON text, because Python's encoder cannot write them all.
ODD_JSON = [
    *("null", "true", "0", "-1", "0.5", "-0.0", "1e999", "1e-999", "NaN", "9" * 400, "9" * 5000),
    *('""', '"a"', '"#"', '"("', '"object"', r'"\u0000"', r'"\ud800"', '"\udfff"', '"9999-12-31"'),
    *("[]", "{}", "[null]", "[[]]", '{"a":{}}', r'{"\ud800":1}', '{"a":1,"a":2}', '{"$ref":"#"}'),
    *("[" * n + "]" * n for n in (150, 300, 900, 5000)),
    '{"a":' * 300 + "1" + "}" * 300,
    json.dumps("x" * 100_000),
]


def rounds(count):
    """A generator of random numbers for each round, so that any round can be run alone."""
    return map(random.Random, range(count * SCALE))


def mutated(rng, data, pieces):
    """Text or bytes with a few spans cut, repeated or replaced by one of `pieces`."""
    for _ in range(rng.randint(1, 4)):
        start = rng.randint(0, len(data))
        end = start + rng.choice([0, 0, 1, 1, 2, 8, 64])
        piece = rng.choice([data[:0], data[start:end] * 2, *rng.choices(pieces, k=3)])
        data = data[:start] + piece + data[end:]
    return data


def with_junk(rng, value, junk=ODD_JSON):
    """The JSON text of `value`, with one of its parts replaced by junk."""
    places, root = [], [copy.deepcopy(value)]

    def visit(holder):
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            if isinstance(holder[key], dict | list):
                visit(holder[key])

    visit(root)
    holder, key = rng.choice(places)
    holder[key] = "<junk>"
    return json.dumps(root[0]).replace('"<junk>"', rng.choice(junk))
