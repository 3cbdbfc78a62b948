import pytest

from agentgraph.targets.target import bundled_names
from agentgraph.testing import explore
from tests.graphs.exploring import gallery


@pytest.mark.parametrize("name", bundled_names())
def test_the_example_survives_any_two_faults(name):
    assert explore(
        **gallery()[name], sometimes=lambda run, deps: run.status == "done", max_seconds=600
    ).complete
