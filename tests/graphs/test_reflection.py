import json

import pytest

from agentgraph import ModelError
from agentgraph.graphs.reflection import Writing, critique, draft, graph, revise
from agentgraph.testing import ScriptedModel, run_node


def review(text, good_enough=False):
    return json.dumps({"critique": text, "good_enough": good_enough})


def test_draft():
    result = run_node(draft, Writing(task="Greet."), deps=ScriptedModel(["Hi."]))
    assert result.changes == {"text": "Hi."}


@pytest.mark.parametrize(
    ("good_enough", "earlier", "edge", "changes"),
    [
        (True, ["a", "b"], "good", {"accepted": True}),
        (False, ["a"], "weak", {"critiques": ["a", "Curt."]}),
        (False, ["a", "b"], "limit", {"critiques": ["a", "b", "Curt."]}),
    ],
)
def test_critique(good_enough, earlier, edge, changes):
    writing = Writing(task="Greet.", text="Hi.", critiques=earlier)
    result = run_node(critique, writing, deps=ScriptedModel([review("Curt.", good_enough)]))
    assert (result.edge, result.changes) == (edge, changes)


def test_a_revision_sees_the_draft_and_every_critique():
    model = ScriptedModel(["Good morning."])
    writing = Writing(task="Greet.", text="Hi.", critiques=["Curt.", "Informal."])
    assert run_node(revise, writing, deps=model).changes == {"text": "Good morning."}
    assert model.requests[0].messages[-1].text == (
        "Task: Greet.\n\nDraft: Hi.\n\nRewrite it to mend this:\n- Curt.\n- Informal."
    )


@pytest.mark.parametrize("revisions", [0, 2])
def test_a_critic_that_is_never_content_cannot_keep_the_run_going(revisions):
    model = ScriptedModel(lambda r: "Hi." if r.response_format == "text" else review("No."))
    run = graph.run(Writing(task="Greet.", max_revisions=revisions), deps=model)
    assert run.path == ["draft", "critique", *["revise", "critique"] * revisions]
    assert (run.status, run.state.accepted) == ("done", False)


def test_a_review_that_cannot_be_read_is_no_approval():
    with pytest.raises(ModelError, match="no usable reply"):
        graph.run(Writing(task="Greet."), deps=ScriptedModel(lambda request: "Looks fine!"))
