"""The location of rath's cache folder."""

import os
import sys
from pathlib import Path

from platformdirs import user_cache_dir


def cache_dir() -> Path:
    """`RATH_CACHE_DIR`, or else the platform's usual cache folder. It may not exist yet."""
    usual = user_cache_dir("rath", appauthor=False, opinion=False)
    if sys.platform == "darwin":  # Here platformdirs would follow XDG_CACHE_HOME, and rath doesn't.
        usual = "~/Library/Caches/rath"
    return Path(os.environ.get("RATH_CACHE_DIR") or usual).expanduser().absolute()
