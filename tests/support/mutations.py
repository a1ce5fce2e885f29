"""Seeded damage to valid input, for the tests that fuzz a reader."""


def mutated(rng, data, words=()):
    """The bytes after one to four cuts, repeats, flips or insertions of the format's own words."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(data) + 1)
        span = slice(start, start + rng.choice([0, 0, 1, 1, 2, 4, 8, 40]))
        match rng.randrange(10):
            case 0:
                del data[span]
            case 1:
                data[span] *= rng.choice([2, 3, 50])
            case 2:
                data[span] = rng.randbytes(len(data[span]))
            case 3:
                data[span] = rng.choice([b"\0", b"\xff", b"\x7f"]) * len(data[span])
            case _:
                data[span] = rng.choice(words) if words else rng.randbytes(len(data[span]))
    return bytes(data)
