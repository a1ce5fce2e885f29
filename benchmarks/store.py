"""The store's size and speed on SQLite. Run: python benchmarks/store.py"""

import tempfile
import time
from pathlib import Path

from rath import Chunk, Session, Usage
from rath.llm import Text
from rath.runs.store import open_store


def message(n: int) -> Chunk:
    """A made-up message of 200 characters. Every other one is a model's, with its usage."""
    text = [Text(f"{n} ".ljust(200, "x"))]
    if n % 2:
        return Chunk("assistant", text, "agent", "model", "stop", Usage(n, 50), f"resp_{n}")
    return Chunk("user", text)


def forks(path: Path) -> None:
    base = Session(map(message, range(1000)))
    open_store(path).close()
    empty = path.stat().st_size
    with open_store(path) as store:
        store.save(base, "base")
    one = path.stat().st_size
    with open_store(path) as store:
        start = time.process_time()
        for n in range(1000):
            store.save(base.user(message(2000 + 2 * n).text), f"fork-{n}")
        each = time.process_time() - start
    size = path.stat().st_size
    print(f"one session of 1,000 chunks: {one / 1e3:.0f} kB ({empty / 1e3:.0f} kB when empty)")
    print(
        f"with 1,000 forks: {size / 1e3:.0f} kB, {size / one:.2f} times; {each:.1f} ms CPU a fork"
    )


def long(path: Path) -> None:
    session = Session(map(message, range(100_000)))
    with open_store(path) as store:
        for name, work in [
            ("save", lambda: store.save(session)),
            ("load", lambda: store.load(session.id)),
            ("delete", lambda: store.delete_session(session.id)),
        ]:
            start = time.process_time()
            work()
            print(f"{name} 100,000 chunks: {time.process_time() - start:.1f} s CPU")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for measure in (forks, long):
            measure(Path(folder, f"{measure.__name__}.db"))
