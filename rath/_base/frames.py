"""pandas and numpy values as plain data that keeps their labels and dates."""

import sys
from collections import Counter
from typing import Any


def labelled(value: Any) -> object:
    """Convert the outer layer of a pandas or numpy value. Return any other value unchanged."""
    # If the package was never imported, the value cannot be one of its types.
    pd, np = sys.modules.get("pandas"), sys.modules.get("numpy")
    if np and isinstance(value, np.ndarray | np.generic):
        return _from_numpy(value, np)
    if not pd:
        return value
    if isinstance(value, pd.DataFrame):
        return _rows(value)
    if isinstance(value, pd.Series):
        if _is_default_index(value.index):
            return _cells(value)
        if value.index.nlevels == 1 and value.index.is_unique:
            return dict(zip(_cells(value.index), _cells(value), strict=True))
        return _rows(value.to_frame("value" if value.name is None else value.name))
    if value is pd.NaT or value is pd.NA:
        return None
    if isinstance(value, pd.Timestamp):
        return value.isoformat()
    return str(value) if isinstance(value, pd.Period | pd.Interval | pd.Timedelta) else value


def _from_numpy(value: Any, np: Any) -> object:
    kind = value.dtype.kind
    if kind not in "Mm" and not value.dtype.names:
        return value.tolist()
    if value.ndim:
        return list(value)
    if value.dtype.names:
        return {name: value[name] for name in value.dtype.names}
    return None if np.isnat(value) else str(value)  # `tolist` would give nanoseconds.


def _is_default_index(index: Any) -> bool:
    """Whether an index is the 0, 1, 2 that pandas gives to rows without labels."""
    pd = sys.modules["pandas"]
    counts = isinstance(index, pd.RangeIndex) and index.equals(pd.RangeIndex(len(index)))
    return counts and index.name is None


def _cells(column: Any) -> list[Any]:
    missing = column.isna().tolist()
    return [None if gap else cell for cell, gap in zip(column.tolist(), missing, strict=True)]


def _rows(frame: Any) -> list[dict[str, Any]]:
    """An object for each row, with the index first. Columns of one name are numbered."""
    levels = () if _is_default_index(frame.index) else enumerate(frame.index.names)
    columns = [
        ("index" if name is None else name, frame.index.get_level_values(at)) for at, name in levels
    ]
    seen, table = Counter[str](), {}
    for label, column in (*columns, *frame.items()):
        parts = label if isinstance(label, tuple) else (label,)
        seen[name := " ".join(str(labelled(part)) for part in parts).strip()] += 1
        table[name if seen[name] == 1 else f"{name} ({seen[name]})"] = _cells(column)
    return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
