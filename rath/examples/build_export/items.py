"""The text of an item in an export, read into its name, properties and mods."""

import re
from contextlib import suppress
from typing import Any
from xml.etree.ElementTree import Element

NUMBER = r"-?\d{1,9}(?:\.\d{1,9})?"
_RANGE = re.compile(rf"([+-]?)\(({NUMBER})-({NUMBER})\)")
_ROLL = re.compile(r"\{range:([^{}]*)\}")
_VARIANT = re.compile(r"\{variant:([\d,]+)\}")


def lines_of(text: str) -> list[str]:
    """The lines that are not blank, trimmed."""
    return [line.strip() for line in re.split(r"[\r\n]", text) if line.strip()]


def roll(mod: str, share: float = 0.5) -> str:
    """The mod with each range, such as `(20-40)`, replaced by the value that far into it."""

    def value(found: re.Match[str]) -> str:
        sign, low, high = found.groups()
        places = max(len(end.partition(".")[2]) for end in (low, high))
        exact = (float(low) + share * (float(high) - float(low))) * (-1 if sign == "-" else 1)
        size = int(abs(exact) * 10**places + 0.500001) / 10**places  # Halves round away from 0.
        return f"{'-' if exact < 0 else '+' if sign == '+' else ''}{size:.12g}"

    return _RANGE.sub(value, mod)


def read_item(element: Element) -> dict[str, Any]:
    """The item in an `Item` element, with the values that its mods rolled."""
    lines = lines_of("\n".join(element.itertext()))
    rarity = lines.pop(0)[7:].strip() if lines and lines[0].startswith("Rarity:") else ""
    # A normal or magic item has one line, with the base inside its name.
    two = rarity.upper() not in ("NORMAL", "MAGIC") and len(lines) > 1 and ":" not in lines[1]
    title, lines = lines[: 1 + two], lines[1 + two :]
    for at, line in enumerate(lines):
        if count := re.fullmatch(r"Implicits:\s*(\d{1,4})", line):
            head, mods, implicits = lines[:at], lines[at + 1 :], int(count[1])
            break
    else:
        at = next((at for at, line in enumerate(lines) if ": " not in line), len(lines))
        head, mods, implicits = lines[:at], lines[at:], 0

    shares = {each.get("id"): each.get("range", "") for each in element.iterfind("ModRange")}
    mods = [_rolled(mod, shares.get(str(at), "")) for at, mod in enumerate(mods, 1)]

    # A unique lists the mods of all its variants, and has only those of the selected ones.
    chosen = {line.partition(":")[2].strip() for line in head if re.match("Selected.*Var", line)}
    chosen = chosen or {value for key, value in element.items() if key.startswith("variant")}

    def selected(mods: list[str]) -> list[str]:
        if not chosen:
            return mods
        tagged = ((mod, _VARIANT.search(mod)) for mod in mods)
        return [_VARIANT.sub("", mod) for mod, v in tagged if not v or chosen & {*v[1].split(",")}]

    return dict(zip(("name", "base"), title or ["unnamed"], strict=False)) | {
        "rarity": rarity,
        "properties": [line for line in head if not line.startswith("Unique ID:")],
        "implicits": selected(mods[:implicits]),
        "mods": selected(mods[implicits:]),
    }


def _rolled(mod: str, listed: str) -> str:
    """The roll is in the line's tag, or in a `ModRange`, or else it is the middle."""
    tag = _ROLL.search(mod)
    with suppress(ValueError):
        if 0 <= (share := float(tag[1] if tag else listed or 0.5)) <= 1:
            return roll(_ROLL.sub("", mod), share)
    return mod  # A roll that makes no sense is shown as it is written.
