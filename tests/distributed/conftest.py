from functools import partial

import pytest

from agentgraph import open_store


@pytest.fixture(autouse=True)
def no_temporal_settings(clean_surroundings, monkeypatch, tmp_path):
    """No test reads the developer's own Temporal profile."""
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "temporal.toml"))


@pytest.fixture
def store(database):
    with open_store(database) as store:
        yield store


@pytest.fixture
def client(store, temporal):
    from agentgraph.distributed import Client

    return Client(store, temporal.address)


@pytest.fixture
def serving(database, temporal):
    from tests.distributed.fleet import serving

    return partial(serving, database, temporal)


@pytest.fixture
def fleet(database, temporal):
    from tests.distributed.fleet import Fleet

    with Fleet(database, temporal) as fleet:
        yield fleet
