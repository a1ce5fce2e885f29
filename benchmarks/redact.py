"""The CPU time of redaction, on prose and on text that is made to be slow.

Run it with `python benchmarks/redact.py`. Linear time shows as the same figure at both sizes.
"""

import random
import time

import rath

SIZES = 20_000, 200_000
DELTA = 4
random.seed(0)
TEXTS = {
    "prose": "Your order 1042 of 3 March has left our store, and it will arrive on Friday. ",
    "one word": "a",
    "at signs": "a@",
    "a domain": "a@" + "b." * SIZES[-1],
    "one number": "4",
    "spaces": "4" + " " * SIZES[-1],
    "single digits": "4 ",
    "pairs of digits": " ".join(str(random.randrange(10, 100)) for _ in range(SIZES[-1])),
    "groups of four": " ".join(str(random.randrange(1000, 10_000)) for _ in range(SIZES[-1])),
    "IBAN beginnings": "DE89 ",
}


def main() -> None:
    check = rath.redact()
    print(f"Microseconds a character, at {SIZES[0]:,} and {SIZES[1]:,} characters")
    for name, unit in TEXTS.items():
        whole, streamed = [], []
        for size in SIZES:
            text, feed = (unit * (size // len(unit) + 1))[:size], check.stream()
            began = time.process_time()
            check(text)
            between = time.process_time()
            for at in range(0, size, DELTA):
                feed(text[at : at + DELTA])
            whole.append(f"{(between - began) / size * 1e6:6.1f}")
            streamed.append(f"{(time.process_time() - between) / size * 1e6:6.1f}")
        print(f"{name:16} whole {' '.join(whole)}   streamed {' '.join(streamed)}")


if __name__ == "__main__":
    main()
