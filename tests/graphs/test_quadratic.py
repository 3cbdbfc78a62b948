"""The quadratic example: its tools, and the whole job on the embedded model."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentgraph import ReActAgent
from agentgraph.models.local import LocalModel
from graphs.quadratic import (
    DEFAULT_INPUT,
    SYSTEM_PROMPT,
    smallestRealNumber,
    solveQuadraticEquation,
)
from tests.models.real_models import needs_real_model


@pytest.mark.parametrize(
    ("a", "b", "c", "roots"),
    [
        (1, 2, -3, ["-3", "1"]),
        (1, 0, -10000, ["-100", "100"]),
        (1, -6, 9, ["3", "3"]),
        (1, 0.2, 0.01, ["-0.1", "-0.1"]),
        (1, 0, -2, ["-1.41421356237", "1.41421356237"]),
        (-3, -0.0, 0, ["0", "0"]),
        (1, 4, 0, ["-4", "0"]),
        (1, 2, 5, ["-1+2i", "-1-2i"]),
        (-1, 0, -9, ["0+3i", "0-3i"]),
        (0, 2, -1, ["0.5"]),
        (0, 2, 0, ["0"]),
        (0, 0, 1, "There is no solution."),
        (0, 0, 0, "Every number is a solution."),
        (1, 1e100, 1, ["-1e+100", "-1e-100"]),
        (1e300, 2e300, -3e300, ["-3", "1"]),
        (1e-300, 2e-300, -3e-300, ["-3", "1"]),
        (1e-300, 1e300, 0, ["-1e+600", "0"]),
    ],
)
def test_roots(a, b, c, roots):
    assert solveQuadraticEquation(a, b, c) == roots


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_coefficients_must_be_finite(bad):
    with pytest.raises(ValueError, match="finite"):
        solveQuadraticEquation(1, bad, 1)


@pytest.mark.parametrize(
    ("x1", "x2", "smallest"),
    [
        ("1", "-3", "-3"),
        ("10", "9", "9"),
        ("-1e+600", "-1e+599", "-1e+600"),
        ("-1+2i", " 5 ", "5"),
        ("2 + 0i", "3", "2 + 0i"),
        ("-1+2i", "-1-2i", "There are no real numbers."),
        ("i", "-30j", "There are no real numbers."),
    ],
)
def test_smallest_real_number(x1, x2, smallest):
    assert smallestRealNumber(x1, x2) == smallest


@pytest.mark.parametrize("bad", ["", "-", "nan", "root", "1+2"])
def test_what_is_no_number_gets_an_example(bad):
    with pytest.raises(ValueError, match="Write it like"):
        smallestRealNumber("1", bad)


whole = st.integers(-(10**9), 10**9)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(whole.filter(bool), whole, whole)
def test_the_tools_find_the_smaller_root_that_an_equation_was_built_from(a, x1, x2):
    roots = solveQuadraticEquation(a, -a * (x1 + x2), a * x1 * x2)
    assert sorted(map(int, roots)) == sorted([x1, x2])
    assert smallestRealNumber(*roots) == str(min(x1, x2))


@needs_real_model
def test_the_embedded_model_solves_it_with_the_tools():
    tools = [solveQuadraticEquation, smallestRealNumber]
    agent = ReActAgent(LocalModel(), SYSTEM_PROMPT, tools, display="off")
    run = agent.run(DEFAULT_INPUT)

    calls = [call for message in agent.messages for call in message.tool_calls]
    assert calls[0].name == "solveQuadraticEquation"
    assert json.loads(calls[0].arguments) == {"a": 1, "b": 2, "c": -3}
    assert calls[-1].name == "finalAnswer"
    assert run.path[-2:] == ["think", "finalize"]
    # The equation holds a -3 too, so look at how the answer ends.
    assert run.output.rstrip(".").endswith(" -3")
