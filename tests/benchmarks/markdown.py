"""Figures and tables as Markdown."""

import math

UNITS = {"s": 1, "ms": 1e-3, "µs": 1e-6, "kB": 1e3, "MB": 1e6, "MiB": 2**20}


def number(value):
    """Three significant digits, and never an exponent."""
    if not value or not math.isfinite(value):
        return "0" if value == 0 else "n/a"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def amount(value, unit):
    return f"{number(value / UNITS[unit])} {unit}"


def spread(samples, name, unit, per=1):
    """The median, then the least and the most."""
    least, *_, most = sorted(value / per / UNITS[unit] for value in samples.values(name) * 2)
    return f"{amount(samples.median(name) / per, unit)} ({number(least)} to {number(most)})"


def verdict(is_met):
    return "met" if is_met else "**missed**"


def table(rows):
    """Rows that are dicts with the same keys, which head the columns."""
    if not rows:
        return ""
    lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def section(title, *blocks):
    return "\n\n".join([f"### {title}", *filter(None, blocks)])
