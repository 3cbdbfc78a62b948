"""The embedded model's score on quadratics that no prompt was tuned on.

python -m tests.benchmarks.quadratics
"""

import copy
import json
import re
from functools import partial

from agentgraph.graphs import quadratic
from agentgraph.testing import Case, run_cases

# Each with its coefficients and its smallest real root, if it has one.
EQUATIONS = {
    "x^2-7x+12=0": ((1, -7, 12), 3),
    "x^2+9x+20=0": ((1, 9, 20), -5),
    "x^2-3x-28=0": ((1, -3, -28), -4),
    "2x^2+5x-3=0": ((2, 5, -3), -3),
    "3x^2-12x+9=0": ((3, -12, 9), 1),
    "x^2-49=0": ((1, 0, -49), -7),
    "x^2+6x=0": ((1, 6, 0), -6),
    "x^2-10x+25=0": ((1, -10, 25), 5),
    "4x^2+4x-15=0": ((4, 4, -15), -2.5),
    "x^2+4x+13=0": ((1, 4, 13), None),
}


def is_solved(coefficients, root, run):
    """Whether the tool got the right numbers and the answer says what it found. A guess fails."""
    calls = [call for message in run.state.messages for call in message.tool_calls]
    given = [json.loads(c.arguments) for c in calls if c.name == "solveQuadraticEquation"]
    if dict(zip("abc", coefficients, strict=True)) not in given:
        return False
    if root is None:
        return bool(re.search(r"\bno real|not .*real", run.output))
    numbers = re.findall(r"-?\d+(?:\.\d+)?", run.output.rpartition(" is ")[2])
    return [float(number) for number in numbers] == [root]


if __name__ == "__main__":
    agent = copy.copy(quadratic.agent)
    agent.model = "local"
    cases = [
        Case(f"What is the smallest root of {equation}?", partial(is_solved, *solution))
        for equation, solution in EQUATIONS.items()
    ]
    report = run_cases(agent, cases, concurrency=1)
    print(report)
    for result in report.results:
        calls = [c for message in result.run.state.messages for c in message.tool_calls]
        print(*(f"{c.name}{c.arguments}" for c in calls), "->", result.run.text)
