import copy

from agentgraph import open_store
from agentgraph.graphs import memory
from agentgraph.testing import ScriptedModel, call


def assistant(*script):
    agent = copy.copy(memory.agent)
    agent.model, agent.store, agent.display = ScriptedModel(script), open_store(), "off"
    return agent


def told(agent):
    return " ".join(m.text for m in agent.model.requests[-1].messages if m.role == "system")


def test_a_note_reaches_the_same_users_other_threads_until_it_is_forgotten():
    save, forget = call("save_note", topic="desk", text="120 cm"), call("forget_note", topic="desk")
    agent = assistant(save, "Noted.", "120 cm.", forget, "Not yours.", "Still.", forget, "Gone.")
    agent.run("Remember my desk.", thread="1", tags={"user": "ada"})
    recalled = agent.run("How wide is it?", thread="2", tags={"user": "ada"})
    assert "120 cm" in told(agent)
    assert "120 cm" not in agent.history("2")[0].text

    agent.run("Forget Ada's desk.", thread="3", tags={"user": "bob"})
    assert "120 cm" not in told(agent)
    agent.run("And now?", thread="4", tags={"user": "ada"})
    assert "120 cm" in told(agent)

    agent.run("Forget it.", thread="4")
    assert "120 cm" not in told(agent)
    assert agent.replay(recalled).output == "120 cm."


def test_the_model_cannot_name_a_user():
    agent = assistant(call("save_note", topic="a", text="b", user="bob"), "No.")
    agent.run("Save it for Bob.", thread="1", tags={"user": "ada"})
    assert memory.Notes("bob").read() == memory.Notes("ada").read() == {}
