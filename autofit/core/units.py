"""Sizes and durations, as people type and read them."""

import re

from autofit.core.errors import UsageError

MiB, GiB = 2**20, 2**30
_NUMBER = r"(\d{1,15}(?:\.\d*)?|\.\d+)"


def parse_size(text: str) -> int:
    """A bare letter is binary, as in SLURM: 20G and 20GiB are the same, and 20GB is 20 × 10⁹."""
    match = re.fullmatch(_NUMBER + r"\s*(?:([kmgt])(ib|i|b)?|b)", text.strip().lower())
    if not match or float(match[1]) <= 0:
        raise UsageError(f"{text!r} is not a size", "give a positive number with its unit, such as 20GiB or 512MiB.")
    power = "kmgt".index(match[2]) + 1 if match[2] else 0
    return max(1, int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** power))


def parse_duration(text: str) -> float:
    clean = text.strip().lower()
    part = _NUMBER + r"\s*(d|h|min|m|s)\s*"
    seconds = 0.0
    if clock := re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,4}):(\d\d):(\d\d)", clean):
        seconds = sum(int(count or 0) * unit for count, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
    elif len(clean) < 100 and re.fullmatch(f"(?:{part})+", clean):
        units = {"d": 86400, "h": 3600, "min": 60, "m": 60, "s": 1}
        seconds = sum(float(count) * units[unit] for count, unit in re.findall(part, clean))
    if seconds <= 0:
        raise UsageError(f"{text!r} is not a duration", "give its unit, such as 90s, 15m, 1h30m or 01:30:00.")
    return seconds


def size(count: float) -> str:
    """To three figures."""
    amount, unit = (count / GiB, "GiB") if count >= 1000 * MiB else (count / MiB, "MiB")
    decimals = sum(amount < bound for bound in (10, 100))
    return f"{amount:.{decimals}f} {unit}"


def duration(seconds: float) -> str:
    whole = round(seconds)
    if whole < 90:
        return f"{whole} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 90 else f"{minutes // 60} h {minutes % 60} min"
