"""A thread is drawn from its turns' journals."""

import re
import time

from agentgraph import Agent, Limits, Usage, open_store
from agentgraph.distributed import Client
from agentgraph.models import Price
from agentgraph.testing import ScriptedModel, call
from agentgraph.view.turns import Turns
from tests.view import agents, samples
from tests.view.test_page import expect, visit


def chatting(store, **options):
    model = ScriptedModel(lambda _: "Noted. " * 40, usage=Usage(100, 10), price=Price(100, 100))
    return Agent(model, store=store, display="off", name="chat", **options)


def test_earlier_turns_keep_their_speakers_verdicts_and_sub_agents(page):
    agent = agents.support(open_store())
    first = agents.complaint(agent)
    agent.resume(first, {first.questions[0].id: False}, by="kim")
    visit(page, agent.run("Thanks anyway.", thread="acme/ada"), "#view=conversation")
    talk = page.locator(".conversation")
    expect(talk.locator(".divider")).to_have_text(
        [
            re.compile("Turn 1"),
            f"Turn 2 · {first.id[:8]}",
            "support hands over to billing",
            "This turn",
        ]
    )
    expect(talk.locator(".card").last.locator("header")).to_contain_text("deniedby kim")
    expect(talk.locator(".subtalk .card")).to_contain_text("refunded in full")
    expect(talk.get_by_text("System prompt of support")).to_have_count(1)
    speakers = talk.locator("> .said[data-role=assistant] > header > b").all_text_contents()
    assert list(dict.fromkeys(speakers)) == ["support", "billing"]


def test_a_call_that_timed_out_in_an_earlier_turn_is_in_doubt(page):
    model = ScriptedModel([call("transfer", amount=5), "Sorry.", "Hello."])
    agent = Agent(model, tools=[samples.transfer], display="off")
    agent.run("Pay", thread="t")
    visit(page, last := agent.run("Hi", thread="t"), "#view=conversation")
    expect(page.locator(".conversation .card .badge")).to_have_text("in doubt")
    expect(page.locator(".turn .badge")).to_have_text(["done", "in doubt"])
    # Alone in a store, it has only its messages, which do not say whether the call ran.
    last.store.export(last.id, "run.jsonl")
    visit(page, open_store().import_run("run.jsonl"), "#view=conversation")
    page.reload()
    expect(page.locator(".conversation .card .badge")).to_have_text("error")


def test_a_fork_has_the_turns_before_its_origin_unless_it_changed_them(page):
    model = ScriptedModel([call("transfer", amount=5), "Sorry.", *["Hello."] * 5])
    agent = Agent(model, tools=[samples.transfer], display="off")
    first, origin, _ = (agent.run(text, thread="t") for text in ("Pay", "Hi", "Later"))
    visit(page, agent.fork(agent.fork(origin, at=0), at=0), "#view=conversation")
    expect(page.locator(".divider")).to_contain_text([first.id[:8], "This turn"])
    expect(page.locator(".conversation .card .badge")).to_have_text("in doubt")
    expect(page.locator(".said[data-role=user] .text")).to_have_text(["Pay", "Hi"])
    messages = origin.record.top.state_before(0)["messages"]
    messages[0]["text"] = "Pay up"
    visit(page, agent.fork(origin, at=0, changes={"messages": messages}), "#view=conversation")
    expect(page.locator(".said[data-role=user] .text")).to_have_text(["Pay up", "Hi"])


def test_a_file_has_trimmed_turns_and_their_table_but_no_later_turn(page):
    agent = chatting(open_store(), limits=Limits(context_tokens=250))
    runs = [agent.run(f"Fact {i}. " + "So it is. " * 20, thread="t") for i in range(15)]
    assert "Fact 0" not in str(runs[13].state)
    visit(page, runs[13], "#view=conversation")
    assert "Fact 14" not in page.content()
    expect(page.locator(".said[data-role=user] .text")).to_have_text(
        [re.compile(f"^Fact {i}\\.") for i in range(14)]
    )
    expect(page.locator(".turn").first).to_contain_text("trimmed")
    page.keyboard.press("3")
    rows = page.get_by_label("By turn").locator("tbody tr")
    expect(rows).to_have_text([re.compile(f"^{i + 1}\\. Fact .*110\\$0.011") for i in range(14)])


def test_a_wait_for_an_approver_is_no_work():
    agent = agents.support(store := open_store(), approver=lambda *_: time.sleep(0.2) or True)
    run = agents.complaint(agent)
    at_work = Turns(store.backend).around(run.id)[1]["values"][1]
    assert 0 < at_work <= sum(step.seconds for step in run.steps) - 0.2


def test_a_turn_that_steered_another_says_so():
    def reply(request):
        if len(model.requests) == 1:
            ids.append(Client(store).submit(agent, "In blue.", thread="t", if_busy="steer"))
            return call("echo", text="x")
        return "Blue it is."

    ids, store, model = [], open_store(), ScriptedModel(reply)
    agent = Agent(model, tools=[samples.echo], store=store, display="off", name="painter")
    agent.run("Paint it.", thread="t")
    agent.recover(ids[0])
    first, second, _ = Turns(store.backend).around(agent.run("Thanks.", thread="t").id)
    assert "In blue." in str(first["tracks"])
    assert "steered an earlier turn" in second["tracks"][0]["talk"][0]["heading"]


def test_turns_sort_by_a_column(page):
    agent = agents.support(open_store())
    paused = agents.complaint(agent)
    done = agent.resume(paused, {paused.questions[0].id: True})
    visit(page, done, "#view=time")
    page.get_by_label("By turn").get_by_role("button", name="Tokens").click()
    rows = page.get_by_label("By turn").locator("tbody tr")
    expect(rows).to_have_text([re.compile("^2. My desk"), re.compile("^1. I am Ada")])


def test_a_replaced_turn_shows_what_it_did_for_good_and_none_of_its_words(page):
    model = ScriptedModel(["Hello.", call("echo", text="x"), "Sent.", "Fine.", "Bye."])
    agent = Agent(model, tools=[samples.echo], display="off")
    agent.run("Hi", thread="t")
    regretted = agent.run("My PIN is 4711", thread="t")
    agent.run("Never mind", thread="t", replace=regretted.id)
    visit(page, agent.run("Bye", thread="t"), "#view=conversation")
    assert "My PIN" not in page.content()
    expect(page.locator(".said[data-role=user] .text")).to_have_text(["Hi", "Never mind", "Bye"])
    gone = page.locator(".turn", has_text="replaced by turn 3")
    expect(gone).to_contain_text("It called echo, which cannot be undone.")
    visit(page, regretted)
    expect(page.locator("header.run")).to_contain_text("Turn 3 replaced this one")


def test_an_agents_own_conversation_is_drawn_from_its_runs_until_it_is_edited():
    agent = chatting(store := open_store())
    runs = [agent.run("One"), agent.run("Two")]
    del agent.messages[:2]
    runs += [agent.run("Three"), agent.run("Four")]
    told = [
        [t["subject"] for t in Turns(store.backend).around(r.id) if "tracks" in t] for r in runs
    ]
    assert told == [[], ["One"], [], ["Three"]]


def test_each_turn_is_read_once(monkeypatch):
    with open_store("runs.db") as store:
        agent = chatting(store)
        last = [agent.run(f"Fact {i}", thread="t") for i in range(30)][-1]
    with open_store("runs.db") as store:
        reads, read = [], store.backend.read
        monkeypatch.setattr(store.backend, "read", lambda *a: reads.append(a) or read(*a))
        turns = Turns(store.backend)
        for _ in range(2):
            assert sum("tracks" in turn for turn in turns.around(last.id)) == 29
    assert len(reads) <= 32


def test_reacts_prompts_are_not_the_users_and_its_replies_are_labelled(page):
    visit(page, samples.react_run(), "#view=conversation")
    expect(page.locator(".said[data-role=user]")).to_have_count(1)
    expect(page.locator(".cue").first).to_contain_text("Plan only your first step")
    expect(page.locator(".said > header .kind")).to_have_text(
        [*["thought", "action"] * 3, "answer"]
    )


def test_search_goes_from_message_to_message_and_into_a_long_text(page):
    agent = chatting(open_store())
    for text in ("A needle.", "Hay.", "Hay. " * 2000 + "A needle again.", "The last needle."):
        run = agent.run(text, thread="t")
    visit(page, run, "#view=conversation")
    search = page.get_by_label("Search steps")
    search.fill("needle")
    for place, words in enumerate(["A needle.", "A needle again.", "The last needle."], 1):
        expect(page.get_by_role("status")).to_have_text(f"{place} of 3 messages")
        expect(page.locator(".found")).to_contain_text(words)
        expect(page.locator(".found mark")).to_be_in_viewport()
        search.press("Enter")


def test_the_note_on_a_replaced_turn_is_not_the_users(page):
    model = ScriptedModel([call("echo", text="x"), "Sent.", "Fine.", "Bye."])
    agent = Agent(model, tools=[samples.echo], display="off")
    again = agent.run("No", thread="t", replace=agent.run("Send", thread="t").id)
    for run, said in (again, ["No"]), (agent.run("Bye", thread="t"), ["No", "Bye"]):
        visit(page, run, "#view=conversation")
        expect(page.locator(".said[data-role=user] .text")).to_have_text(said)
        expect(page.locator(".cue")).to_contain_text("Note to the model [A part of this")
        expect(page.locator(".cue")).to_contain_text("- echo(")
        expect(page.get_by_text("list_withdrawn_calls")).to_have_count(0)


def test_search_ignores_accents_and_finds_the_words_of_badges(page):
    calls = [call("refund", order=1, amount=5), call("transfer", amount=5)]
    tools = [agents.refund, samples.transfer]
    agent = Agent(
        ScriptedModel([*calls, "Sorry.", "Bye."]), tools=tools, display="off", approver=None
    )
    first = agent.run("I am Zoë Łoś, or Rene\u0301e [1+1]", thread="t")
    first = agent.resume(first, {first.questions[0].id: False}, by="Bob")
    for run in first, agent.run("Hi", thread="t"):
        visit(page, run)
        for view in "12":
            page.locator("header.run").click(position={"x": 1, "y": 1})
            page.keyboard.press(view)
            for words in "zoe los", "RENÉE [1+", "denied by Bob", "in doubt":
                page.get_by_label("Search steps").fill("zoey")
                expect(page.get_by_role("status")).to_have_text("No match")
                page.get_by_label("Search steps").fill(words)
                expect(page.get_by_role("status")).to_have_text(re.compile("^1 of "))
