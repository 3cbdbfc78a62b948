"""Workers and their clients: embedded on one machine, or through Temporal on many.

The journal is the only truth. Nothing but ids, hashes and counters passes through Temporal.
"""

from agentgraph.distributed.client import Client
from agentgraph.distributed.schedule import Schedule
from agentgraph.distributed.worker import Worker
from agentgraph.errors import SchedulerError

__all__ = ["Client", "Schedule", "SchedulerError", "Worker"]
