"""Workers for tests: in a thread, or as real processes that can be killed and frozen."""

import asyncio
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from agentgraph import open_store
from agentgraph.distributed import Worker
from tests.distributed import apps
from tests.servers import PATIENCE, eventually


@contextmanager
def serving(url, temporal, *subjects, **options):
    """A worker with a store of its own, in a thread. It drains as the block ends."""
    loop = asyncio.new_event_loop()
    with open_store(url) as store:
        worker = Worker(*subjects, store=store, temporal=temporal and temporal.address, **options)
        task = loop.create_task(worker.aserve())

        def serve():
            with suppress(asyncio.CancelledError):
                loop.run_until_complete(task)

        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        try:
            yield
        finally:
            loop.call_soon_threadsafe(task.cancel)
            thread.join(PATIENCE)
            loop.close()


class Fleet:
    """`agentgraph worker` processes in the working folder, none of which outlives the block."""

    def __init__(self, url, temporal):
        self._options = ["--store", url, *(["--temporal", temporal.address] if temporal else [])]
        self._logs = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._logs:
            process.kill()
            process.wait()

    def start(self, name, *options, count=1):
        """Start workers for a name in `apps`, and give them once they serve."""
        command = [sys.executable, "-m", "agentgraph", "worker", f"{apps.__file__}:{name}"]
        started = []
        for _ in range(count):
            log = Path(f"worker-{uuid4().hex}.log").resolve()
            with log.open("w") as output:
                process = subprocess.Popen(
                    [*command, *self._options, *options], stdout=output, stderr=output
                )
            self._logs[process] = log
            started.append(process)
        for process in started:
            self.expect(process, "Serving")
        return started

    def log(self, process):
        return self._logs[process].read_text()

    def expect(self, process, text):
        eventually(lambda: text in self.log(process) or process.poll() is not None)
        assert text in self.log(process), self.log(process)
