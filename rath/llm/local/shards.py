"""A copy of a model whose weights are in files of very different sizes.

The engine maps all the weight files at once, and releases each only after copying all of it. With
one file, or files of equal size, the weights are therefore in memory twice. With unequal sizes, the
small files are released early, which lowers the peak.
"""

import json
import shutil
from bisect import bisect
from pathlib import Path
from typing import Any

# The shares of the weights at which a new file begins.
_CUTS = (0.06, 0.16, 0.3, 0.55)
_BLOCK = 2**24


def copy_in_shards(folder: Path, copy: Path) -> None:
    """A safetensors file is the length of a JSON header, that header, and the tensors' bytes."""
    tensors = [each for file in sorted(folder.glob("model*.safetensors")) for each in _list(file)]
    total, done = sum(end - start for *_, start, end in tensors), 0
    groups: list[list[Any]] = [[] for _ in range(len(_CUTS) + 1)]
    for tensor in tensors:
        groups[bisect(_CUTS, done / total)].append(tensor)
        done += tensor[-1] - tensor[-2]
    groups = [group for group in groups if group]
    copy.mkdir()
    for number, group in enumerate(groups, 1):
        _write(copy / f"model-{number:05}-of-{len(groups):05}.safetensors", group)
    for file in folder.glob("*.json"):
        if not file.name.endswith(".index.json"):
            shutil.copyfile(file, copy / file.name)


def _list(file: Path) -> list[tuple[str, dict[str, Any], Path, int, int]]:
    """Each tensor's name and description, and where its bytes are."""
    with file.open("rb") as opened:
        length = min(int.from_bytes(opened.read(8), "little"), file.stat().st_size)
        header = json.loads(opened.read(length))
    header.pop("__metadata__", None)
    at = 8 + length
    return [
        (name, entry, file, at + entry["data_offsets"][0], at + entry["data_offsets"][1])
        for name, entry in header.items()
    ]


def _write(shard: Path, tensors: list[Any]) -> None:
    header, at = {}, 0
    for name, entry, _, start, end in tensors:
        header[name] = entry | {"data_offsets": [at, at := at + end - start]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with shard.open("wb") as out:
        out.write(len(text).to_bytes(8, "little") + text)
        for *_, file, start, end in tensors:
            with file.open("rb") as source:
                source.seek(start)
                for offset in range(start, end, _BLOCK):
                    out.write(source.read(min(_BLOCK, end - offset)))
