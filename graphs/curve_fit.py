"""An agent that fits curves to points in its workspace. The model sees the fits, never a point.

For your own data, set `agent.workspace["points"]` to a list of `[x, y]`.
"""

import math
from random import Random
from statistics import linear_regression
from typing import Literal

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from agentgraph import Agent, Workspace, tool

DEFAULT_INPUT = "Which curve fits my data best?"
FEWEST_POINTS = 5  # with fewer, any curve fits, and its formula gives the points away

Shape = Literal["linear", "exponential", "logarithmic", "power"]
Point = tuple[FiniteFloat, FiniteFloat]

# Each is a straight line on the right axes: its formula, and whether x and y need a log scale.
SHAPES: dict[Shape, tuple[str, bool, bool]] = {
    "linear": ("y = {a:.4g} + {b:.4g} * x", False, False),
    "exponential": ("y = {a:.4g} * exp({b:.4g} * x)", False, True),
    "logarithmic": ("y = {a:.4g} + {b:.4g} * ln(x)", True, False),
    "power": ("y = {a:.4g} * x^{b:.4g}", True, True),
}


@tool(read_only=True)
def fit_curves(workspace: Workspace) -> list[str]:
    """Fit each shape of curve to the user's data. The best fit comes first."""
    points, fits = _points(workspace), []
    for shape, (formula, _, _) in SHAPES.items():
        try:
            a, b = _fit(shape, points)
            misses = (y - _value(shape, a, b, x) for x, y in points)
            error = math.hypot(*misses) / math.sqrt(len(points))
        except (ValueError, OverflowError):
            continue
        if math.isfinite(error):
            fits.append((error, f"{shape}: {formula.format(a=a, b=b)}, RMS error {error:.3g}"))
    return [text for _, text in sorted(fits)] or ["No curve fits these points."]


@tool(read_only=True)
def predict(workspace: Workspace, shape: Shape, x: float) -> float:
    """The y at x on the fitted curve of this shape."""
    points = _points(workspace)
    try:
        return float(f"{_value(shape, *_fit(shape, points), x):.4g}")
    except (ValueError, OverflowError):
        # The model reads a tool's errors, and those of `math` may quote a point.
        raise ValueError(f"No {shape} curve fits the data and has a value at {x}.") from None


def _points(workspace: Workspace) -> list[Point]:
    try:
        points = TypeAdapter(list[Point]).validate_python(workspace.get("points"))
    except ValidationError:  # whose message would quote the data
        raise ValueError("The workspace's points must be pairs of finite numbers.") from None
    if len({x for x, _ in points}) < FEWEST_POINTS:
        raise ValueError(f"A fit needs at least {FEWEST_POINTS} different values of x.")
    return points


def _fit(shape: Shape, points: list[Point]) -> tuple[float, float]:
    _, log_x, log_y = SHAPES[shape]
    slope, intercept = linear_regression(
        [math.log(x) if log_x else x for x, _ in points],
        [math.log(y) if log_y else y for _, y in points],
    )
    return math.exp(intercept) if log_y else intercept, slope


def _value(shape: Shape, a: float, b: float, x: float) -> float:
    _, log_x, log_y = SHAPES[shape]
    term = b * (math.log(x) if log_x else x)
    return a * math.exp(term) if log_y else a + term


def sample_points() -> list[list[float]]:
    """Made-up measurements: y = 3 * exp(0.4 * x), with 2% of noise."""
    noise = Random(0)
    return [[x / 20, 3 * math.exp(0.4 * x / 20) * noise.gauss(1, 0.02)] for x in range(1, 201)]


agent = Agent(
    "auto",
    "Your tools already have the user's data. Call fit_curves first, then answer from its result.",
    [fit_curves, predict],
    workspace={"points": sample_points()},
    max_iterations=6,
    name="curve_fit",
)
