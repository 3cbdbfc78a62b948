"""A loaded skill outlasts the trimming of the history."""

from pathlib import Path

import pytest

from agentgraph.agent import Limits
from agentgraph.agent.window import estimate_request
from agentgraph.testing import call
from tests.agent.agents import agent_for

PAGES = [call("page")] * 6


def page() -> str:
    return "word " * 380


def make(script, texts, **limits):
    for name, text in texts.items():
        Path("skills", name).mkdir(parents=True)
        Path("skills", name, "SKILL.md").write_text(f"---\ndescription: A skill.\n---\n{text}")
    steps = iter(script)
    return agent_for(
        lambda request: next(steps) if request.tools else "A summary.",
        page,
        skills="skills",
        limits=Limits(context_tokens=2000, **limits),
    )


def sent(agent):
    requests = [request for request in agent.model.requests if request.tools]
    assert max(map(estimate_request, requests)) <= 2000
    return ["".join(message.text for message in request.messages) for request in requests]


@pytest.mark.parametrize("summarize", [False, True])
@pytest.mark.parametrize("thread", [None, "t"])
def test_it_is_in_every_later_request_of_every_later_turn(summarize, thread):
    loads = [call("load_skill", name="Refunds"), call("load_skill", name="missing")]
    script = [loads, *PAGES, "one", *PAGES, "two", "three"]
    agent = make(script, {"refunds": "NEVER OVER 50."}, summarize=summarize)
    for _ in range(3):
        agent.run("Go.", thread=thread)
    assert [text.count("NEVER OVER 50.") for text in sent(agent)] == [0] + [1] * 15
    assert "left out" in sent(agent)[-1] and "missing" not in sent(agent)[-1]


def test_the_oldest_give_way_and_the_model_is_told():
    texts = {name: name * 1500 for name in "abcd"}
    agent = make([*(call("load_skill", name=name) for name in texts), *PAGES, "ok"], texts)
    agent.run("Go.")
    last = sent(agent)[-1]
    assert "d" * 1500 in last and "a" * 1500 not in last
    assert "the skill a, which no longer fits" in last


def test_it_is_forgotten_with_the_history():
    agent = make([call("load_skill", name="a"), *PAGES, "one", *PAGES, "two"], {"a": "NEVER."})
    agent.run("Go.")
    agent.reset()
    agent.run("Go.")
    assert [text for text in sent(agent)[8:] if "NEVER." in text] == []
