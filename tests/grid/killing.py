"""A real process that takes up a run, and is killed in the middle of it."""

import multiprocessing
import signal
import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from agentgraph import open_store
from tests.servers import PATIENCE


@contextmanager
def killed(door, turn):
    """Start a turn through a door, and have another process take it up, which is killed as the block ends.

    Until then it stands inside the tool `hold`. If a payment needs approval first, it approves, and
    stands between the rules and that call. After the block, the door goes on with the run.
    """
    customer = turn.customer
    customer.is_model_down = True  # so that the door lets go of the run before it has done anything
    door.start(turn)
    run = door.rest(turn)
    customer.is_model_down = False

    # Forks of a process that has done the imports start in a few hundredths of a second.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__, "tests.grid.doors"])
    ours, theirs = processes.Pipe()
    arguments = replace(turn, earlier=[], shown=[]), door.location, run.id, theirs
    process = processes.Process(target=_take_up, args=arguments, daemon=True)
    with pytest.MonkeyPatch.context() as patch, theirs:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
        process.start()
    try:
        assert ours.poll(PATIENCE)
        customer.done, customer.stamps = ours.recv()
        yield
    finally:
        process.kill()
        process.join()
        ours.close()
    assert process.exitcode == -signal.SIGKILL
    door.take_over(turn)


def _take_up(turn, location, id, pipe):
    def stand():
        pipe.send((customer.done, customer.stamps))
        threading.Event().wait()

    customer = turn.customer
    customer.enter()
    customer.meanwhile = stand
    with open_store(location) as store:
        [question] = turn.subject.recover(id, store=store).questions
        customer.passed = lambda use: use.tool.name == "pay" and stand()
        turn.subject.resume(id, {question.id: True}, store=store)
