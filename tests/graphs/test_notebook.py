from copy import copy

from agentgraph import Workspace
from agentgraph.graphs import notebook
from agentgraph.testing import ScriptedModel, call


def test_a_note_outlasts_the_history_and_reaches_the_model_only_when_read():
    agent = copy(notebook.agent)
    agent.model = ScriptedModel([call("write_note", title="WiFi", text="Orchard"), "Saved."])
    agent.run("Note it.")
    assert agent.workspace == {"wifi": "Orchard"}

    agent.reset()
    agent.model = ScriptedModel([[call("list_notes"), call("read_note", title="wifi")], "Found."])
    agent.run("Which network?")
    assert "Orchard" not in repr(agent.model.requests[0])
    assert [m.text for m in agent.messages if m.role == "tool"] == ['["wifi"]', "Orchard"]


def test_a_missing_note_lists_the_others():
    text = notebook.read_note(Workspace({"wifi": "Orchard"}), "door")
    assert text == "There is no note 'door'. The titles are: ['wifi']"
