from pathlib import Path

import pytest

from agentgraph import ConflictError, open_store
from agentgraph.graphs.refund import Ticket, graph


def test_an_approved_refund_is_paid_once():
    with open_store("runs.db") as store:
        paused = graph.run(Ticket(amount=250), store=store)
    [question] = paused.questions
    assert question.prompt == "Refund 250.00?"
    with open_store("runs.db") as store:
        run = graph.resume(paused.id, {question.id: True}, store=store)
        with pytest.raises(ConflictError):
            graph.resume(paused.id, {question.id: True}, store=store)
    reference, amount = Path("refunds.txt").read_text().split()
    assert (amount, run.state.receipt) == ("250.00", f"receipt-{reference[:8]}")


def test_a_denied_refund_is_not_paid():
    paused = graph.run(Ticket(amount=250))
    assert graph.resume(paused, {paused.questions[0].id: False}).path == ["triage", "review"]
    assert not Path("refunds.txt").exists()


def test_spam_is_never_reviewed():
    assert graph.run(Ticket(amount=0)).path == ["triage"]
