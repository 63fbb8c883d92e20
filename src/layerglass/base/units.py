"""Times and sizes for people."""

from __future__ import annotations


def duration(seconds: float) -> str:
    return _scaled(seconds, (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)))


def size(count: float) -> str:
    return _scaled(count, (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 1.0)))


def _scaled(amount: float, units: tuple[tuple[str, float], ...]) -> str:
    unit, scale = next((unit for unit in units if abs(amount) >= 0.9995 * unit[1]), units[-1])
    digits = 0 if abs(amount) >= 99.95 * scale or scale == units[-1][1] else 1 if abs(amount) >= 9.995 * scale else 2
    return f"{amount / scale:,.{digits}f} {unit}"
