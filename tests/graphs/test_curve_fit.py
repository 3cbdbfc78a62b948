import copy
import math

import pytest

from agentgraph import Workspace
from agentgraph.agent import act
from agentgraph.graphs.curve_fit import agent, fit_curves, predict, sample_points
from agentgraph.testing import ScriptedModel, agent_deps, agent_state, call, run_node


def points_on(curve, xs=range(1, 11)):
    return Workspace({"points": [[x, curve(x)] for x in xs]})


@pytest.mark.parametrize(
    ("curve", "shape", "formula"),
    [
        (lambda x: 2 + 3 * x, "linear", "y = 2 + 3 * x"),
        (lambda x: 5 * math.exp(-0.5 * x), "exponential", "y = 5 * exp(-0.5 * x)"),
        (lambda x: 1 + 4 * math.log(x), "logarithmic", "y = 1 + 4 * ln(x)"),
        (lambda x: 2 * x**1.5, "power", "y = 2 * x^1.5"),
    ],
)
def test_the_curve_that_made_the_points_comes_first(curve, shape, formula):
    assert fit_curves(points_on(curve))[0].startswith(f"{shape}: {formula},")
    assert predict(points_on(curve), shape, 20) == pytest.approx(curve(20), rel=1e-3)


def test_shapes_that_cannot_pass_through_the_points_are_left_out():
    assert fit_curves(points_on(abs, range(-2, 3))) == ["linear: y = 1.2 + 0 * x, RMS error 0.748"]


def test_the_sample_hides_an_exponential():
    state = agent_state(
        call("predict", shape="exponential", x=12), workspace={"points": sample_points()}
    )
    result = run_node(act, state, deps=agent_deps(agent.tools))
    assert float(result.state.results["call_1"].text) == pytest.approx(3 * math.exp(4.8), rel=0.02)


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        ([[x + 0.73195, x * x + 0.73195] for x in range(50)], "power: y ="),
        ([[x, -0.73195 - x * x] for x in range(50)], "No power curve fits"),
        ([[1, "73195 kg"]] * 9, "pairs of finite numbers"),
        ([[1, 2, 73195]] * 9, "pairs of finite numbers"),
        ([[1, 73195], [2, 73195]] * 9, "at least 5 different values"),
        (None, "pairs of finite numbers"),
    ],
)
def test_no_point_reaches_the_model_even_in_an_error(points, expected):
    fitter = copy.copy(agent)
    fitter.model = ScriptedModel([call("fit_curves"), call("predict", shape="power", x=3), "Done."])
    fitter.workspace = {"points": points}
    fitter.run("Fit.", display="off")
    sent = repr(fitter.model.requests)
    assert expected in sent
    assert "73195" not in sent
