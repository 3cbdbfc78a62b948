import json
from pathlib import Path

import pytest

from agentgraph import StepLimitError, Usage, open_store
from agentgraph.graphs.supervisor import Job, ask_accountant, ask_clerk, conclude, graph, supervise
from agentgraph.testing import ScriptedModel, call, run_node

JOB = Job(request="What do 12 lamps cost?")


def assign(worker, task="Go."):
    return json.dumps({"worker": worker, "task": task})


def repeat_result(request):
    return request.messages[-1].text


@pytest.mark.parametrize("worker", ["clerk", "accountant", "nobody"])
def test_the_supervisors_choice_is_the_edge(worker):
    result = run_node(supervise, JOB, deps=ScriptedModel([assign(worker, "Price it.")]))
    assert (result.edge, result.changes) == (worker, {"task": "Price it."})


def test_an_unknown_worker_goes_back_to_the_model():
    model = ScriptedModel([assign("janitor"), assign("clerk")])
    assert run_node(supervise, JOB, deps=model).edge == "clerk"


def test_the_turns_run_out():
    job = Job(request="Go.", max_turns=2, reports=["one", "two"])
    assert run_node(supervise, job, deps=ScriptedModel()).edge == "limit"


@pytest.mark.parametrize(("item", "report"), [("Lamps", "34.5"), ("sofa", "chair, desk, lamp.")])
def test_the_clerk(item, report):
    model = ScriptedModel([call("unit_price", item=item), repeat_result])
    assert report in run_node(ask_clerk, JOB, deps=model).state.reports[0]


def test_the_accountant_reads_the_earlier_reports():
    model = ScriptedModel([call("multiply", price=34.5, quantity=12), repeat_result])
    job = Job(request="12 lamps?", task="Multiply.", reports=["It is 34.5."])
    reports = run_node(ask_accountant, job, deps=model).state.reports
    assert reports == ["It is 34.5.", "The accountant reports: 414.0"]
    briefing = model.requests[0].messages[-1].text
    assert briefing == "Request: 12 lamps?\nIt is 34.5.\nYour task: Multiply."


@pytest.mark.filterwarnings("ignore:The agent reached max_iterations")
def test_a_worker_that_never_answers_is_stopped():
    model = ScriptedModel(lambda request: call("unit_price", item="lamp"))
    with pytest.raises(StepLimitError, match="clerk reached max_iterations=4"):
        run_node(ask_clerk, JOB, deps=model)


def test_conclude():
    assert run_node(conclude, JOB, deps=ScriptedModel(["414."])).changes == {"answer": "414."}


@pytest.mark.parametrize("approved", [True, False])
def test_a_workers_approval_pauses_the_whole_run_and_its_tokens_count(approved):
    invoice = call("write_invoice", customer="Ada", total=414)
    script = [assign("accountant"), invoice, "Done.", assign("nobody"), "All done."]
    model = ScriptedModel(script, usage=Usage(10, 1))
    with open_store("runs.db") as store:
        paused = graph.run(JOB, deps=model, store=store)
    [question] = paused.questions
    assert question.about["arguments"] == {"customer": "Ada", "total": 414}
    with open_store("runs.db") as store:
        run = graph.resume(paused.id, {question.id: approved}, deps=model, store=store)
    assert (run.state.answer, run.usage) == ("All done.", Usage(50, 5))
    written = [path.read_text() for path in Path().glob("invoices.txt")]
    assert written == ["'Ada' 414.00\n"] * approved
