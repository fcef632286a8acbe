"""Numbers as people read them, for every report and message.

A figure has three significant digits and keeps its trailing zeros, so that a column lines up. With `prose` it has up to
four and no trailing zeros, which suits a sentence that holds a figure against a limit.
"""

import math

UNKNOWN = "-"


def decimals(value: float, digits: int = 3) -> int:
    """How many places after the point give that many significant digits."""
    return max(0, digits - 1 - math.floor(math.log10(abs(float(f"{value:.{digits}g}"))))) if value else 0


def number(value: float | None, prose: bool = False) -> str:
    if value is None or not math.isfinite(value):
        return UNKNOWN
    return _trimmed(f"{value:,.{decimals(value, 4)}f}") if prose else f"{value:,.{min(6, decimals(value))}f}"


def duration(us: float | None, prose: bool = False) -> str:
    return _scaled(us, ("us", "ms", "s"), prose)


def size(amount: float | None) -> str:
    return f"{amount:.0f} B" if amount is not None and amount < 999.5 else _scaled(amount, ("B", "kB", "MB"), False)


def share(value: float | None, prose: bool = False) -> str:
    return UNKNOWN if value is None else f"{_trimmed(number(value * 100, prose))}%"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def quantity(value: float | None, unit: str, prose: bool = False) -> str:
    """A value in a unit of the metric table."""
    if unit == "us":
        return duration(value, prose)
    if unit == "share":
        return share(value, prose)
    return UNKNOWN if value is None else f"{number(value, prose)} {unit}"


def _scaled(value: float | None, units: tuple[str, str, str], prose: bool) -> str:
    """Each unit is a thousand of the one before. A value that would round to 1,000 takes the next."""
    if value is None:
        return UNKNOWN
    limit = 999.95 if prose else 999.5
    step = 2 if value >= limit * 1000 else 1 if value >= limit else 0
    return f"{number(value / 1000**step, prose)} {units[step]}"


def _trimmed(digits: str) -> str:
    return digits.rstrip("0").rstrip(".") if "." in digits else digits
