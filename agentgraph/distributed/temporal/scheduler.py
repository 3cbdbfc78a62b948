"""The connection to Temporal, the names that a store's runs have there, and its errors in plain words."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from hashlib import sha256

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, DescribeTaskQueueRequest
from temporalio.client import Client
from temporalio.common import Priority, WorkflowIDConflictPolicy
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError, RPCStatusCode

from agentgraph.api.store import Store
from agentgraph.distributed.temporal.workflow import HEARTBEAT_TIMEOUT, RunWorkflow, SliceId
from agentgraph.errors import SchedulerError
from agentgraph.stores.postgres import PostgresBackend
from agentgraph.support.secrets import redact, register_secret
from agentgraph.support.text import shorten
from agentgraph.support.threads import in_thread

_PATIENCE = timedelta(seconds=3)
_ADDRESS = r"([\w.-]+|\[[\w:.]+\])(:\d+)?"


class Scheduler:
    """Temporal at `address`, for the runs of one store.

    Every name includes the store's id, so that stores can share a namespace and never mix.
    """

    def __init__(self, store: Store, address: str) -> None:
        if not (isinstance(store, Store) and isinstance(store.backend, PostgresBackend)):
            raise SchedulerError(
                "With Temporal, workers share their runs through PostgreSQL. "
                "Give a store at a postgresql:// URL."
            )
        if not (isinstance(address, str) and re.fullmatch(_ADDRESS, address)):
            raise SchedulerError(
                "Give Temporal's address as HOST:PORT, and any key in TEMPORAL_API_KEY."
            )
        self.backend = store.backend
        self._address = address
        self._client: Client | None = None

    def queue(self, graph: str) -> str:
        """The task queue of a graph's runs. A worker polls those of the graphs that it has."""
        return f"agentgraph-{self.backend.id}-{graph}"

    def _workflow_id(self, run_id: str) -> str:
        return f"agentgraph-{self.backend.id}-{run_id}"

    async def connect(self) -> Client:
        """The SDK's client. Its namespace, TLS and API key come from the SDK's own configuration."""
        if self._client is None:
            with self.explaining():
                config = ClientConfig.load_client_connect_config()
                config["target_host"] = self._address
                if key := config.get("api_key"):
                    register_secret(key)
                client = await Client.connect(**config)
                # This finds a wrong namespace or key before anything is stored.
                await client.workflow_service.describe_namespace(
                    DescribeNamespaceRequest(namespace=client.namespace)
                )
                self._client = client
        return self._client

    async def tell(self, run_id: str) -> None:
        """Have Temporal act on a run's stored requests, and note in the store that it was told."""
        if state := await in_thread(self.backend.lease_state, run_id):
            # A new run needs the hint too, since it may have a deleted run's key and workflow.
            await self.schedule(run_id, state.graph, state.party, hint=True)
            if state.untold is not None:
                await in_thread(self.backend.mark_told, run_id, state.untold)

    async def schedule(self, run_id: str, graph: str, party: str, *, hint: bool) -> None:
        """See that the run has an open workflow. With `hint`, one that waits looks again at once.

        A server that has fairness turned on takes turns between runs with a different `party`.
        """
        client = await self.connect()
        with self.explaining(f" Run {run_id} is stored, and goes on once a worker finds it."):
            await client.start_workflow(
                RunWorkflow.run,
                args=[SliceId(run_id), 0],
                id=self._workflow_id(run_id),
                task_queue=self.queue(graph),
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                start_signal="hint" if hint else None,
                rpc_timeout=_PATIENCE,
                priority=Priority(
                    fairness_key=sha256(f"{self.backend.id}{party}".encode()).hexdigest()[:16]
                ),
                # A worker can also die holding a workflow task, and the default is 10 s.
                task_timeout=HEARTBEAT_TIMEOUT - timedelta(seconds=1),
            )

    async def obstacle(self, run_id: str, graph: str) -> str | None:
        """Why no worker takes the run, if Temporal knows of a reason."""
        client = await self.connect()
        with self.explaining():
            queue = await client.workflow_service.describe_task_queue(
                DescribeTaskQueueRequest(
                    namespace=client.namespace,
                    task_queue=TaskQueue(name=self.queue(graph)),
                    task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
                )
            )
            if not queue.pollers:
                return f"No worker serves {graph} for this store. Start one with agentgraph worker."
            try:
                found = await client.get_workflow_handle(self._workflow_id(run_id)).describe()
            except RPCError as error:
                if error.status != RPCStatusCode.NOT_FOUND:
                    raise
                return "Temporal does not know of the run. Recover it through Temporal."
        failures = (activity.last_failure for activity in found.raw_description.pending_activities)
        return next((f.message for f in failures if f.HasField("application_failure_info")), None)

    @contextmanager
    def explaining(self, consequence: str = "") -> Iterator[None]:
        """Turn what the SDK raises into an error for a user."""
        try:
            yield
        except (RPCError, RuntimeError, ValueError, OSError) as error:
            raise SchedulerError(
                f"Temporal at {self._address} cannot be used: {explain(error)}{consequence}"
            ) from None


# The first pattern that is found gives the cause and the fix.
_EXPLANATIONS = {
    r"ConnectionRefused|Connection refused": (
        "nothing listens there. "
        "Check the address, or start a server for a trial with `temporal server start-dev`."
    ),
    r"dns error": "its host name is unknown. Check the address.",
    r"Namespace (\S+) (?:is|was) not found": (
        r"it has no namespace '\1'. Create it, or correct TEMPORAL_NAMESPACE."
    ),
    r"Certificate": "a TLS certificate was refused. Check the TEMPORAL_TLS_* settings.",
    r"InvalidMessage|tls handshake": (
        "it does not answer in TLS, which an API key turns on. "
        "For a server without TLS, set TEMPORAL_TLS=false."
    ),
    r"Unauthenticated|PermissionDenied|unauthorized": (
        "it refused the credentials. Check TEMPORAL_API_KEY and TEMPORAL_NAMESPACE."
    ),
    r"tcp connect error|TimedOut|[Tt]imeout": (
        "it does not answer. Check the address, and that the server is up."
    ),
    r"Failed client connect": (
        "what answers there does not speak Temporal's protocol. Give its gRPC port, usually 7233, "
        "and not its web UI's. For a server that needs TLS, set TEMPORAL_TLS=true."
    ),
}


def explain(error: Exception) -> str:
    """The cause of `error` and its fix, to follow a colon."""
    text = redact(" ".join(str(error).split()))
    for pattern, explanation in _EXPLANATIONS.items():
        if found := re.search(pattern, text):
            return found.expand(explanation)
    quoted = re.search(r'message: "([^"]+)"', text)
    cause = shorten(quoted[1] if quoted else text, 300).rstrip(".")
    return f"{cause}. Check the server, the address and the TEMPORAL_* settings."
