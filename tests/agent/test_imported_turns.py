import pytest

from agentgraph import Limits, StoreError, open_store
from tests.agent.agents import agent_for


def chat(store, texts, **options):
    agent = agent_for(lambda request: "Ok.", name="a", store=store, **options)
    runs = [agent.run(text, thread="t") for text in texts]
    for run in runs:
        store.export(run.id, f"{run.state.query[:5]}.jsonl")
    return agent


def test_a_turn_cannot_take_over_another_thread_of_its_name(store):
    chat(open_store(), ["ada 1", "ada 2"])
    bob = chat(store, ["bob 1"])
    for file in ("ada 1.jsonl", "ada 2.jsonl"):
        with pytest.raises(StoreError, match="another thread named 't'"):
            store.import_run(file)
    assert [message.text for message in bob.history("t")] == ["bob 1", "Ok."]


def test_the_turns_of_one_thread_join_each_other():
    agent, store = chat(open_store(), "123"), open_store()
    for name in "123":
        store.import_run(f"{name}.jsonl")
    assert agent.history("t", store=store) == agent.history("t")


def test_a_late_turn_alone_has_the_history_that_it_holds():
    texts = [f"{number:05} " + "word " * 40 for number in range(12)]
    agent, store = chat(open_store(), texts, limits=Limits(context_tokens=400)), open_store()
    store.import_run("00011.jsonl")
    history = agent.history("t", store=store)
    assert 2 <= len(history) < 24 and history == agent.history("t")[-len(history) :]
