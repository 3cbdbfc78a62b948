"""A ReAct agent that solves quadratic equations with two tools."""

import math
import re
from decimal import Context, Decimal, localcontext

from agentgraph import ReActAgent, tool

DEFAULT_INPUT = "What is the smallest root of x^2+2x-3=0?"
SYSTEM_PROMPT = (
    "You solve quadratic equations with your tools. Find the roots, then always pass them to "
    "smallestRealNumber. The number without an x is always c. If the equation has no x term, "
    "b = 0: 2x^2-7=0 has a = 2, b = 0, c = -7."
)

_DIGITS = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
_NUMBER = re.compile(
    rf"(?P<real>[+-]?{_DIGITS}(?=[+-]|$))?(?:[+-]?(?P<imaginary>{_DIGITS})?(?P<i>[ij]))?", re.I
)


def solveQuadraticEquation(a: float, b: float, c: float) -> list[str] | str:
    """Find the roots of a*x^2 + b*x + c = 0. They may be complex.

    Args:
        a: The coefficient of x^2.
        b: The coefficient of x, or 0 if there is no x term.
        c: The constant, or 0 if there is none.
    """
    if not all(map(math.isfinite, (a, b, c))):
        raise ValueError("a, b and c must be finite numbers.")
    # Decimals keep 0.1 as it was written, and 60 digits hold b*b - 4*a*c without overflow.
    with localcontext(Context(prec=60)):
        return _roots(Decimal(str(a)), Decimal(str(b)), Decimal(str(c)))


def _roots(a: Decimal, b: Decimal, c: Decimal) -> list[str] | str:
    if a == b == 0:
        return "There is no solution." if c else "Every number is a solution."
    if a == 0:
        return [_text(-c / b)]
    discriminant = b * b - 4 * a * c
    if discriminant < 0:
        real, imaginary = _text(-b / (2 * a)), _text((-discriminant).sqrt() / abs(2 * a))
        return [f"{real}+{imaginary}i", f"{real}-{imaginary}i"]
    # Adding terms of one sign cancels nothing. The other root follows from x1 * x2 = c / a.
    q = -(b + discriminant.sqrt().copy_sign(b)) / 2
    return [_text(q / a), _text(c / q if q else q)]


def _text(number: Decimal) -> str:
    rounded = number.normalize(Context(prec=12))
    return format(rounded, "f" if -7 < rounded.adjusted() < 12 else "e") if number else "0"


def smallestRealNumber(x1: str, x2: str) -> str:
    """Pick the smaller real number of two roots.

    Args:
        x1: The first root.
        x2: The second root.
    """
    real = [(value, text) for text in (x1, x2) if (value := _real_value(text)) is not None]
    return min(real)[1].strip() if real else "There are no real numbers."


def _real_value(text: str) -> Decimal | None:
    """The number that `text` spells, or None if it has an imaginary part."""
    match = _NUMBER.fullmatch(text.replace(" ", ""))
    if not match or not match.group():
        raise ValueError(f"{text!r} is not a number. Write it like -1.5 or 2+3i.")
    if match["i"] and Decimal(match["imaginary"] or 1):
        return None
    return Decimal(match["real"] or 0)


agent = ReActAgent(
    "auto",
    SYSTEM_PROMPT,
    [tool(solveQuadraticEquation, read_only=True), tool(smallestRealNumber, read_only=True)],
    name="quadratic",
)
