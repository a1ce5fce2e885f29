"""Whether the machine has the memory and the disk for a model's first load."""

import shutil
from pathlib import Path

from rath.errors import ConfigError

# For each byte of weights in 16 bits, measured on SmolLM2-1.7B. The engine takes 0.3 GB besides.
_MEMORY, _CACHE, _ENGINE_BYTES = 1.1, 0.31, 0.3e9


def needs(size: int) -> str:
    """What a model with weights of this many bytes takes, as a sentence."""
    return (
        f"It needs about {_gb(_memory(size))} of memory to quantise, once, and "
        f"{_gb(max(size, 0.5e9))} to run. The cache takes about {_gb(size * _CACHE)} of disk."
    )


def check_room(name: str, size: int, cache: Path, download: tuple[Path, int] | None = None) -> None:
    """Raise `ConfigError` unless there is room. `download` is its folder and its bytes."""
    import psutil

    free = psutil.virtual_memory().available + psutil.swap_memory().free
    if free < _memory(size):
        raise ConfigError(
            f"Preparing {name} needs {_gb(_memory(size))} of memory, and {_gb(free)} is free. "
            "Close other programs, or choose a smaller or a hosted model with RATH_MODEL."
        )
    wanted = [(cache, size * _CACHE, "RATH_CACHE_DIR")]
    wanted += [(_existing(download[0]), download[1], "HF_HOME")] if download else []
    for folder, _, variable in reversed(wanted):
        needed = sum(count for other, count, _ in wanted if _disk(other) == _disk(folder))
        if (free := shutil.disk_usage(folder).free) < needed:
            raise ConfigError(
                f"Preparing {name} needs {_gb(needed)} on the disk that holds {folder}, and "
                f"{_gb(free)} is free. Free some, or set {variable} to a folder on another disk."
            )


def has_room_for_a_copy(size: int, cache: Path) -> bool:
    return shutil.disk_usage(cache).free > size * 2


def _memory(size: int) -> float:
    return size * _MEMORY + _ENGINE_BYTES


def _existing(folder: Path) -> Path:
    return next(each for each in (folder, *folder.absolute().parents) if each.exists())


def _disk(folder: Path) -> int:
    return folder.stat().st_dev


def _gb(count: float) -> str:
    return f"{max(count / 1e9, 0.1):.1f} GB"
