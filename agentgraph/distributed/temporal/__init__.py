"""Runs on many machines: PostgreSQL keeps the journals, and Temporal says which worker goes on."""

from importlib.util import find_spec

from agentgraph.errors import SchedulerError
from agentgraph.support.extras import how_to_install

if not all(map(find_spec, ("temporalio", "psycopg", "psycopg_pool"))):
    raise SchedulerError(
        f"Working through Temporal needs the temporal extra. {how_to_install('temporal')}"
    )
