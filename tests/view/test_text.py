import re
from pathlib import Path
from uuid import uuid4

import pytest

from agentgraph import END, Agent, Context, Graph, open_store, tool
from agentgraph.graphs import refund
from agentgraph.models import OpenAIChat
from agentgraph.view import diff_text, draw_diff, step_table
from tests.loopback import Loopback, completion, tool_call
from tests.view.samples import (
    Batch,
    Count,
    Note,
    Order,
    counter,
    failed_run,
    fan_out,
    hostile_graph,
    lookalikes,
    orders,
    payer,
    react_run,
)


def lines_of(text):
    """Without times, which vary, and the spaces that align them."""
    timeless = re.sub(r"<?[\d.]+ m?s\b", "T", text)
    return [" ".join(line.split()) for line in timeless.splitlines()]


def table(run):
    return lines_of(step_table(run.record))


def diff(first, second):
    return [line for line in lines_of(diff_text(first.record, second.record))[2:] if line]


def test_a_table_has_steps_effects_changes_and_the_outcome():
    run = orders.run(Order())
    assert table(run) == [
        f"Run {run.id} of orders",
        "step node edge time tokens",
        "0 reserve in stock -> charge T",
        'log += ["reserved"]',
        "1 charge paid -> ship T",
        'effect charge {"item": "kettle", "trouble": "none"} -> "receipt for kettle"',
        'log += ["receipt for kettle"]',
        "2 ship -> END T",
        'log += ["shipped"]',
        "done after 3 steps, T",
    ]


def test_a_table_has_the_unfinished_step_and_its_retries():
    error = "ConnectionError: the bank refused the connection"
    assert table(failed_run())[4:] == [
        "1 charge (failed) T",
        f'effect charge {{"item": "kettle", "trouble": "broken"}} (2 tries) raised {error}',
        f"attempt 1 raised {error}",
        f"attempt 2 raised {error}",
        f"failed in charge after 1 step, T: {error}",
    ]


def test_a_table_has_model_calls_tools_and_tokens():
    lines = table(react_run())
    assert "4 think tools -> approve T 640" in lines
    assert 'model thought -> "The roots are -3 and 1. Next I pick the smaller one."' in lines
    assert 'tool smallestRealNumber {"x1": "-3", "x2": "1"} -> "-3"' in lines
    assert lines[-1] == "done after 10 steps, T, 2,240 tokens, cost unknown"


def test_a_table_has_questions_and_who_answered():
    run = refund.graph.run(refund.Ticket(amount=5))
    id = run.questions[0].id
    assert f'question {id} "Refund 5.00?" is open' in table(run)
    run = refund.graph.resume(run, {id: False}, by="ana")
    assert f'question {id} "Refund 5.00?" -> false by ana' in table(run)


def test_a_table_nests_children_and_cuts_a_fan_out():
    run = fan_out.run(Batch(width=8))
    assert table(run)[3:6] == ["child part 0: counter", "0 tick again -> tick T", "n = 1"]
    assert "\n            n = 1\n" in step_table(run.record)
    assert "and 3 more calls" in table(run)


def test_text_holds_no_control_character_and_no_forged_line():
    run = hostile_graph("a\x1b[2J\u202e\ndone").run(Note())
    for text in (step_table(run.record), diff_text(run.record, counter.run(Count()).record)):
        assert r"a\x1b[2J\u202e\ndone" in text
        assert text.replace("\n", "").isprintable()


def test_an_imported_question_id_stays_text():
    run = refund.graph.run(refund.Ticket(amount=5))
    run.store.export(run.id, file := Path("run.jsonl"))
    file.write_text(file.read_text().replace(run.questions[0].id, r"\u001b[2J"))
    assert r'question \x1b[2J "Refund 5.00?" is open' in table(open_store().import_run(file))


def test_effects_that_only_resemble_an_agents_are_plain_effects():
    search, complete = table(lookalikes())[3:5]
    assert search == 'effect search {"arguments": {"for": "cats"}} -> {"hits": 3}'
    assert complete.startswith('effect complete {"request": ')


def test_like_runs_have_no_difference():
    assert diff(react_run(), react_run()) == [
        "The runs took the same path, with the same effects, answers and states."
    ]


def test_a_diff_names_the_answer_that_parted_the_paths():
    runs = [refund.graph.run(refund.Ticket(amount=5)) for _ in range(2)]
    yes, no = (
        refund.graph.resume(run, {run.questions[0].id: answer})
        for run, answer in zip(runs, (True, False), strict=True)
    )
    assert diff(yes, no)[:11] == [
        "They first act differently in step 1 (review):",
        *("questions.refund.answer", "A true", "B false"),
        *("edge", 'A "yes"', 'B "no"'),
        "The paths part at step 1 (review):",
        "A review --yes--> pay --> END",
        "B review --no--> END",
        "The last states differ:",
    ]


def test_a_diff_lays_a_fork_against_the_step_it_began_at():
    run = orders.run(Order())
    fork = orders.fork(run, at=1, changes={"trouble": "timeout"})
    assert diff(run, fork)[:4] == [
        "The states differ going into step 1 of A and step 0 of B (charge):",
        *("state.trouble", 'A "none"', 'B "timeout"'),
    ]
    assert "The paths part at step 0 of A and step 1 of B (charge):" in diff(fork, run)
    assert "A charge --TimeoutError--> release --> END" in diff(fork, run)


def test_a_diff_finds_a_changed_word_deep_in_a_prompt():
    agents = [payer(), payer()]
    for agent, word in zip(agents, ("small", "large"), strict=True):
        agent.system_prompt = "Be careful. " * 50 + f"Pay {word} invoices."
    lines = diff(*(agent.run("Go") for agent in agents))
    assert lines[1].endswith("arguments.request.messages[0].text")
    assert lines[2].endswith('Pay small invoices."')
    assert "The paths are the same." in lines


def test_a_diff_looks_inside_children():
    results = iter([1, 2])

    async def roll(count: Count, ctx: Context[None]) -> None:
        await ctx.effect("roll", lambda: next(results))

    child = Graph(Count, {roll: END})

    async def play(count: Count, ctx: Context[None]) -> None:
        await ctx.call("die", child, count)

    graph = Graph(Count, {play: END})
    assert diff(graph.run(Count()), graph.run(Count()))[1:4] == [
        "children.die.steps[0].effects.roll.result",
        "A 1",
        "B 2",
    ]


def test_a_diff_shows_a_run_that_stopped_short():
    assert "B charge (unfinished)" in diff(orders.run(Order()), failed_run())


@pytest.fixture
def server():
    pytest.importorskip("openai", reason="openai is not installed")
    with Loopback() as running:
        yield running


def pricing(server, price, answer="It is priced."):
    """A run on a stand-in that makes its ids anew, as a provider does."""

    def calling(name, **arguments):
        return completion("", tool_call(name, None, f"call_{uuid4().hex}", **arguments))

    @tool(requires_approval="always")
    def look_up(item: str) -> float:
        """Give a price."""
        return price

    server.play(
        calling("pricer", query="Tea?"),
        calling("look_up", item="tea"),
        completion(f"{price:.2f}"),
        completion(answer),
    )
    model = OpenAIChat("stand-in", base_url=server.url, api_key="none")
    pricer = Agent(model, tools=[look_up], name="pricer")
    agent = Agent(model, tools=[pricer], display="off", approver=lambda *_: True)
    return agent.run("Price the tea.", thread=uuid4().hex)


def test_a_diff_looks_past_call_ids_to_a_sub_agents_result(server):
    cheap, again, dear = (pricing(server, price) for price in (1.10, 1.10, 9.99))
    assert diff(cheap, again)[0].startswith("The runs took the same path")
    lines = diff(cheap, dear)
    assert lines[:5] == [
        "They first act differently inside pricer, which step 2 (act) calls:",
        *("children.pricer.steps[2].effects.look_up.result", 'A "1.1"', 'B "9.99"'),
        "The paths are the same.",
    ]
    assert not re.search(r"call_\w{32}", "".join(lines))
    dot = draw_diff(cheap.record, dear.record).dot
    [marked] = [line for line in dot.splitlines() if "the first difference is here" in line]
    assert re.search(r"g_0_n\d.*<b>act</b>", marked)


def test_other_wording_is_told_apart_from_other_acts(server):
    lines = diff(pricing(server, 1), pricing(server, 1, "That is the price."))
    assert lines[:2] == ["Their wording first differs in step 4 (think):", "effects.model.reply"]
    assert not any("act differently" in line for line in lines)
