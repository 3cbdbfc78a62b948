"""Whatever happened in one turn, the next message gets an answer."""

from contextlib import suppress
from decimal import Decimal

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from agentgraph import (
    Agent,
    AgentGraphWarning,
    Limits,
    Middleware,
    ModelError,
    ReActAgent,
    RefusedError,
    TokenLimitError,
    Usage,
    open_store,
    tool,
)
from agentgraph.agent import AGENT, Update, ask_model, general
from agentgraph.agent.window import estimate_request
from agentgraph.models import Document, Fallback, Image, Message, Price, Reply
from agentgraph.testing import ScriptedModel, call, explore
from tests.agent.agents import agent_for, results

pytestmark = pytest.mark.filterwarnings("ignore::agentgraph.AgentGraphWarning")

WINDOW = 6000  # bytes
PASTE = "a log line\n" * 2000
BROKEN = Image.from_bytes(b"BM", "image/bmp")
fetch = tool(lambda size: "é" * (size // 2), name="fetch", example={"size": 0}, read_only=True)
swear = tool(lambda: "A BLOCKED word.", name="swear")


def text_of(request):
    return "\n".join(
        part
        for m in request.messages
        for part in (m.text, *(d.text for d in m.documents), *(c.arguments for c in m.tool_calls))
    )


def ended(finish, text=""):
    return Reply(Message("assistant", text), finish=finish)


class Strict(ScriptedModel):
    """A provider with a small window and a filter. As a ScriptedModel, it rejects broken histories.

    It plays its `steps`, and answers "ok" once there are none. It counts `density` times the tokens.
    """

    def __init__(self, steps=(), summary="A summary.", window=WINDOW, density=0):
        super().__init__(self.answer)
        self.steps, self.summary, self.window, self.density = list(steps), summary, window, density
        self.accepted = []

    def answer(self, request):
        said = [m for m in request.messages if m.role != "system"]
        assert said[0].role == "user" and said[-1].role != "assistant"
        assert all(m.text.strip() or m.documents or m.images for m in said if m.role == "user")
        text, pages = text_of(request), sum(d.pages for m in said for d in m.documents)
        if len(text.encode()) + 3000 * pages > self.window:
            raise ModelError("Too long.", status=400, code="context_length_exceeded")
        if any(BROKEN in m.images for m in said):
            raise ModelError("Unsupported image.", status=400)
        if "BLOCKED" in text:
            raise ModelError("Filtered.", status=400, code="content_filter")
        if "CENSORED" in text:
            return ended("content_filter")
        if "REFUSED" in text:
            return ended("refusal", "I cannot help.")
        self.accepted.append(request)
        reply = self.reply_for(self.line(request, said[-1].text))
        usage = Usage(self.density * estimate_request(request), 0)
        return Reply(reply.message, usage, reply.finish)

    def line(self, request, last):
        if last.startswith("Summarize"):
            return self.summary(request) if callable(self.summary) else self.summary
        if last.startswith("Plan only"):
            return "I go on."
        if self.steps:
            return self.steps.pop(0)
        return call("finalAnswer") if request.tool_choice == "required" else "ok"


def on(model, cls=Agent, tools=(fetch, swear), **options):
    return cls(model, tools=tools, display="off", **options)


SIZES = st.sampled_from([10, 900, 2500, 5000, 40_000])
STEPS = st.one_of(
    st.lists(SIZES, min_size=1, max_size=5).map(lambda ns: [call("fetch", size=n) for n in ns]),
    SIZES.map(lambda n: "y" * n),
    SIZES.map(lambda n: call("fetch", size=1, note="z" * n)),
    st.sampled_from(
        [
            call("swear"),
            call("transfer_to_other"),
            call("helper", query="Go."),
            call("helper", query=PASTE),
            "",
            " \n",
            ended("length", "It"),
            ended("context_window", "It"),
            ended("refusal"),
            ModelError("Down.", status=503),
        ]
    ),
)
TURNS = st.tuples(
    SIZES.map(lambda n: "q" * n) | st.sampled_from(["BLOCKED", "CENSORED", "REFUSED"]),
    st.sampled_from(
        [
            {},
            {},
            {"images": [BROKEN]},
            {"documents": [Document(name="log", text=PASTE)]},
            {"documents": [Document.from_bytes(b"%PDF-1.4 /Type /Page")]},
            {"documents": [Document.from_bytes(b"%PDF-1.4" + b" /Type /Page" * 9)]},
        ]
    ),
    st.lists(STEPS, max_size=4),
    st.sampled_from([0, 1, 3, 60]),
)
BUDGETS = st.sampled_from([1000, 4000]).flatmap(
    lambda tokens: st.booleans().map(lambda b: Limits(context_tokens=tokens, summarize=b))
)


@settings(max_examples=40, phases=[Phase.generate])  # shrinking whole conversations takes minutes
@given(
    st.lists(TURNS, min_size=1, max_size=5),
    st.sampled_from([Agent, ReActAgent]),
    st.just(Limits()) | BUDGETS,
    st.sampled_from(["t", None]),
    st.sampled_from(["A summary.", "字" * 9000, "", ended("length", "A"), ended("refusal", "No.")]),
)
def test_a_short_message_is_always_answered_and_every_run_replays(
    turns, cls, limits, thread, summary
):
    model = Strict(summary=summary)
    others = {name: on(model, name=name) for name in ("helper", "other")}
    tools = [fetch, swear, others["helper"]]
    agent = on(model, cls, tools, limits=limits, name="lead", handoffs=[others["other"]])
    for query, files, steps, density in turns:
        model.steps, model.density = list(steps), density
        files = {} if query == "REFUSED" else files  # or the refusal would be the next one's answer
        try:
            run = agent.run(query, thread=thread, **files)
        except (ModelError, TokenLimitError) as error:
            run = error.run
        assert agent.replay(run).status == run.status
        model.steps = []
        assert agent.run("Hello?", thread=thread).output == "ok"
        assert "Hello?" in [message.text for message in model.accepted[-1].messages]
    history = [m.text for m in (agent.history(thread) if thread else agent.messages)]
    assert all(query in history for query, *_ in turns)


@pytest.mark.parametrize("cls", [Agent, ReActAgent])
@pytest.mark.parametrize("thread", ["t", None])
@pytest.mark.parametrize(
    ("limits", "error"), [(Limits(), ModelError), (Limits(context_tokens=1400), TokenLimitError)]
)
def test_a_message_that_can_never_fit_fails_only_its_own_turn(cls, thread, limits, error):
    agent = on(model := Strict(), cls, limits=limits)
    agent.run("I am Ada.", thread=thread)
    with pytest.raises(error, match=r"the query \(about 5504\) .* do not fit"):
        agent.run(PASTE, thread=thread)
    model.requests.clear()
    assert agent.run("Never mind.", thread=thread).output == "ok"
    for text in map(text_of, model.requests):
        assert "I am Ada." in text and "first 1000 of 22000" in text and len(text) < WINDOW


def test_a_system_prompt_that_can_never_fit_is_named():
    with pytest.raises(ModelError, match=r"system prompt and the tools \(about 55\d\d tokens"):
        Agent(model := Strict(), PASTE, display="off").run("Hi.")
    assert len(model.requests) == 1


def test_recovering_with_a_larger_model_sends_the_whole_conversation():
    agent = on(model := Strict(["y" * 2000] * 2))
    agent.run("I am Ada.")
    agent.run("And?")
    with pytest.raises(ModelError) as caught:
        agent.run(PASTE)
    model.window = 10**6
    assert agent.recover(caught.value.run).output == "ok"
    assert [m.text for m in model.accepted[-1].messages[::4]] == ["I am Ada.", PASTE]
    assert {message.sent_characters for message in agent.messages} == {None}


def test_with_no_budget_room_is_made_when_the_provider_asks_and_that_is_said():
    agent, updates = on(model := Strict(["y" * 500] * 40)), []
    with pytest.warns(AgentGraphWarning, match="outgrew the model's context"):
        for number in range(40):
            updates += [getattr(e, "data", None) for e in agent.stream(f"q{number}", thread="t")]
    notes = [u.text for u in updates if isinstance(u, Update) and u.kind == "context"]
    assert len(notes) == len(model.requests) - 40 <= 6 and notes[0].startswith("trimmed the first")
    last = model.requests[-1].messages
    assert "left out" in last[0].text and last[-3].text == "q38"
    assert len(agent.history("t")) == 80


def test_a_result_that_overflows_is_cut_before_the_history_goes():
    agent = on(model := Strict(["Hello.", call("fetch", size=50_000), call("fetch", size=2)]))
    agent.run("I am Ada.")
    assert agent.run("Fetch.").state.iterations == 3
    assert "I am Ada." in text_of(model.requests[-1]) and "[Cut:" in text_of(model.requests[-1])
    assert model.requests[-2] is model.accepted[-2]  # it stays cut in the next round
    assert len(results(agent)[0]) == 25_000


@pytest.mark.parametrize("cls", [Agent, ReActAgent])
def test_the_results_of_one_round_share_the_budget(cls):
    model = Strict([[call("fetch", size=n) for n in (9000, 20, 9000, 9000)]], window=10**6)
    assert on(model, cls, limits=Limits(context_tokens=2000)).run("Read.").output == "ok"
    assert max(map(estimate_request, model.requests)) <= 2000
    sent = [len(m.text) for m in model.accepted[-1].messages if m.role == "tool"][:4]
    assert sent[1] == 10 and sent[0] == sent[2] == sent[3] > 400


def test_a_sub_agent_makes_room_too_and_a_crash_changes_nothing():
    def model(request):
        if len(text_of(request)) > WINDOW:
            raise ModelError("Too large.", status=413)
        if request.messages[-1].role == "tool":
            return request.messages[-1].text[-30:]
        return call("fetch", size=20_000) if "Sub" in text_of(request) else call("sub", query="Sub")

    agent = agent_for(model, agent_for(model, fetch, name="sub"))
    assert agent.run("Go.").output.endswith("of 10000 characters.]")
    agent.reset()

    def is_answered_unless_a_call_failed(run, deps):
        failures = [
            e.error for s in run.record.scopes for step in s.every_step() for e in step.effects
        ]
        if run.status == "done" and all("Too large" in str(f) for f in failures if f):
            assert run.state.answer.endswith("of 10000 characters.]")

    assert explore(agent, "Go.", invariant=is_answered_unless_a_call_failed, faults=1).complete


@pytest.mark.parametrize("word", ["BLOCKED", "CENSORED", "REFUSED"])
def test_what_was_refused_is_not_sent_again_and_the_rest_is(word):
    with open_store("runs.db") as store:
        agent = on(model := Strict(), store=store)
        agent.run("I am Ada.", thread="t")
        with suppress(ModelError):
            agent.run(word, thread="t")
        assert agent.run("Hello?", thread="t").output == "ok"
        assert agent.history("t")[2].text == word
    assert [m.text for m in model.requests[-1].messages if m.role == "user"] == [
        "I am Ada.",
        "[This message is left out, since it was refused.]",
        "Hello?",
    ]


@pytest.mark.parametrize("cls", [Agent, ReActAgent])
def test_a_bad_message_that_never_reached_the_model_does_not_fail_the_next(cls):
    agent = on(ScriptedModel([ModelError("Down.", status=503)]), cls)
    with pytest.raises(ModelError):
        agent.run("BLOCKED", images=[BROKEN])
    agent.model = Strict()
    assert agent.run("Hello?").output == "ok"


def test_nor_does_it_fail_a_turn_that_is_told_of_a_replaced_one():
    pay = tool(lambda: "Paid.", name="pay")
    agent = on(ScriptedModel([ModelError("Down.", status=503)]), name="a")
    with pytest.raises(ModelError):
        agent.run("Look.", images=[BROKEN], thread="t")
    agent.model = Strict([call("pay")])
    paid = agent.run("Pay.", tools=[pay], thread="t")
    assert agent.run("Hello?", thread="t", replace=paid).output == "ok"


def test_what_middleware_refuses_is_not_put_to_it_again():
    class Guard(Middleware):
        async def before_model(self, request, ctx):
            if "secret" in text_of(request):
                raise RefusedError("No secrets.")
            return request

    agent = on(Strict(), middleware=[Guard()])
    with pytest.raises(RefusedError):
        agent.run("A secret.", thread="t")
    assert agent.run("Hello?", thread="t").output == "ok"


@pytest.mark.parametrize("limits", [None, Limits(context_tokens=500, summarize=True)])
def test_a_rule_that_refuses_old_history_says_the_way_out(limits):
    class Guard(Middleware):
        async def before_model(self, request, ctx):
            if "secret" in text_of(request):
                raise RefusedError("No secrets.")
            return request

    store = open_store()
    old = on(Strict(["y" * 3000]), store=store, name="a").run("A secret.", thread="t")
    agent = on(Strict(), store=store, name="a", middleware=[Guard()], limits=limits)
    with pytest.raises(RefusedError, match="No secrets") as caught:
        agent.run("Hello?", thread="t")
    assert str(caught.value) == "No secrets."
    with pytest.raises(RefusedError) as caught:
        agent.run("Hello??", thread="t")
    stored = store.load(caught.value.run.id).error.message
    assert "Guard.before_model has refused two turns" in stored and "replace=" in stored
    assert agent.run("Hello!", thread="t", replace=old).output == "ok"


@pytest.mark.parametrize("context_tokens", [500, 100_000])  # ahead of time, and after an overflow
def test_a_ceiling_too_low_for_a_summary_says_the_way_out(context_tokens):
    store, opening = open_store(), [Message(role, "x" * 900) for role in ["user", "assistant"] * 5]

    def agent(run_tokens):
        limits = Limits(context_tokens, summarize=True, run_tokens=run_tokens)
        return on(Strict(density=1), store=store, name="a", messages=opening, limits=limits)

    with pytest.raises(TokenLimitError, match=r"run_tokens=100\..*summarize=True") as caught:
        agent(100).run("Hello?", thread="t")
    assert agent(100_000).recover(caught.value.run.id).output == "ok"


def test_a_node_that_passes_the_history_to_ask_model_is_not_stuck_either():
    async def screen(state, ctx):
        await ask_model(ctx, "screen", ctx.deps.model, state.messages)

    agent = on(Strict(["", "Fine."]), table={screen: general.think, **AGENT})
    with pytest.raises(ModelError, match="Too long"):
        agent.run(PASTE)
    assert agent.run("Hello?").output == "ok"


def test_a_reply_that_fills_the_window_is_asked_for_again_with_more_room():
    agent = on(model := Strict(["y" * 2000, ended("context_window", "It is"), "Whole."]))
    agent.run("Talk.")
    assert agent.run("More.").output == "Whole."
    assert len(text_of(model.requests[-1])) < 100


def test_a_run_that_failed_on_a_discarded_reply_replays():
    agent = on(Strict([ended("length", "It")]))
    with pytest.raises(ModelError) as caught:
        agent.run("Go.")
    assert agent.replay(caught.value.run).status == "failed"


def test_an_outage_holds_nothing_back():
    agent = on(model := Strict([ModelError("Down.", status=503)]))
    with pytest.raises(ModelError):
        agent.run("q" * 3000)
    agent.run("Again.")
    assert model.requests[-1].messages[0].text == "q" * 3000


def chat(agent, turns):
    return [agent.run("la " * 250).steps[0].edge for _ in range(turns)]


SUMMARIZING = Limits(context_tokens=1000, summarize=True)


@pytest.mark.parametrize(
    "bad",
    ["", ended("length", "Ada is"), ended("refusal", "No."), ModelError("No.", status=400)],
    ids=["blank", "cut off", "refused", "rejected"],
)
def test_no_summary_ever_replaces_a_good_one(bad):
    agent = on(model := Strict(summary="Ada is here."), limits=SUMMARIZING)
    assert "summarized" in chat(agent, 6)
    model.summary = bad
    with pytest.warns(AgentGraphWarning, match="no whole summary"):
        assert set(chat(agent, 6)) == {"fits", "trimmed"}
    assert model.requests[-1].messages[0].text.endswith("Ada is here.")


def test_a_summary_that_was_cut_off_is_asked_for_again_in_fewer_words():
    def summary(request):
        return ended("length") if "at most 75 words" in text_of(request) else "Whole."

    agent = on(model := Strict(summary=summary), limits=SUMMARIZING)
    assert "trimmed" not in chat(agent, 6)
    assert model.requests[-1].messages[0].text.endswith("Whole.")


def test_an_outage_during_a_summary_loses_nothing():
    agent = on(model := Strict(summary=ModelError("Down.", status=503)), limits=SUMMARIZING)
    agent.run("I am Ada.")
    with pytest.raises(ModelError, match="Down"):
        chat(agent, 6)
    model.summary = lambda request: "Ada." if "Ada" in text_of(request) else "Nobody."
    agent.run("Hello?")
    assert model.requests[-1].messages[0].text.endswith("Ada.")


def test_the_summarizer_sees_attachments():
    files = [Document(name="lease.txt", text="Rent: 1375."), Document("https://a.test/", "plan")]
    agent = on(model := Strict(window=10**6), limits=Limits(context_tokens=3000, summarize=True))
    agent.run("Keep these.", documents=files)
    chat(agent, 6)
    seen = next(text for text in map(text_of, model.requests) if text.startswith("Summarize"))
    assert all(word in seen for word in ("lease.txt", "Rent: 1375.", "plan.pdf"))


def test_a_blank_reply_is_asked_for_again_and_then_fails():
    agent = agent_for(["", "Four.", "", " ", "\n", "Five."])
    assert agent.run("How many?").output == "Four."
    assert "blank" in agent.model.requests[1].messages[-1].text and len(agent.messages) == 2
    with pytest.raises(ModelError, match="blank") as caught:
        agent.run("And now?")
    assert caught.value.code == "blank_reply"
    assert agent.recover(caught.value.run).output == "Five."


def test_blank_replies_go_to_the_fallback_and_are_paid_for():
    cent = {"usage": Usage(4000, 1000), "price": Price(input=1, output=6)}
    first, second = ScriptedModel(["", "One.", " ", ""], **cent), ScriptedModel("Two.", **cent)
    agent = Agent(Fallback(first, second), display="off")
    assert agent.run("Go.").output == "One."
    run = agent.run("Go.")
    assert (run.output, run.cost, run.usage.total_tokens) == ("Two.", Decimal("0.03"), 15_000)
    assert run.context_tokens == 4000


def test_calls_that_keep_being_cut_off_name_max_tokens():
    half = Reply(Message("assistant", tool_calls=(call("add"),)), finish="length")
    agent = agent_for([half] * 3 + [call("add", a=1, b=2), "3"])
    with pytest.raises(ModelError, match="Raise max_tokens") as caught:
        agent.run("Add.")
    assert agent.recover(caught.value.run).output == "3"


@pytest.mark.parametrize("is_the_answer", [True, False])
def test_a_filter_that_objects_to_an_earlier_answer_costs_one_turn(is_the_answer):
    def reply(request):
        if any("BAD" in message.text for message in request.messages):
            raise ModelError("Filtered.", status=400, code="content_filter")
        return "BAD" if is_the_answer and len(request.messages) == 1 else "Fine."

    agent = Agent(model := ScriptedModel(reply), display="off")
    agent.run("first", thread="t")
    for text in ["hi"] if is_the_answer else ["BAD", "BAD again"]:
        with pytest.raises(ModelError):
            agent.run(text, thread="t")
    assert [agent.run("hi", thread="t").output for _ in "12"] == ["Fine."] * 2
    assert ("first" in str(model.requests[-1])) != is_the_answer


def test_a_pdf_whose_data_is_cut_off_is_left_to_the_provider_to_refuse():
    def answer(request):
        if any(message.documents for message in request.messages):
            raise ModelError("Invalid PDF.", status=400)
        return "ok"

    agent = on(ScriptedModel(answer), limits=Limits(context_tokens=10_000))
    with pytest.raises(ModelError, match="Invalid PDF"):
        agent.run("Read it.", documents=[Document("data:application/pdf;base64,JVBER")])
    assert agent.run("Hello?").output == "ok"
