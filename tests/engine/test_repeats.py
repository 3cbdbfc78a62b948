"""The rules for repeats, under ordinary errors."""

import asyncio
import socket
import urllib.request
import uuid
from contextlib import suppress

import httpx2
import pytest
import urllib3

from agentgraph import END, DriftError, EffectError, Graph, InDoubtError, Migration, node
from agentgraph.journal.events import Progress
from tests.kit import Box, Outside, answer, only, tries


def failed(graph):
    with pytest.raises(Exception) as caught:
        graph.run(Box())
    return caught.value.run


def paying(bank, **options):
    async def pay(state, ctx):
        state.value = await ctx.effect("pay", bank, 250, **options)

    return pay


def caused_by(cause, explicit=True):
    error = ValueError("the payment failed")
    setattr(error, "__cause__" if explicit else "__context__", cause)
    return error


def status_error(status):
    request = httpx2.Request("POST", "http://127.0.0.1/pay")
    return httpx2.HTTPStatusError("", request=request, response=httpx2.Response(status))


UNKNOWN = [
    TimeoutError(),
    ConnectionResetError(),
    BrokenPipeError(),
    InDoubtError(),
    httpx2.ReadTimeout(""),
    httpx2.RemoteProtocolError(""),
    status_error(504),
    caused_by(TimeoutError()),
    caused_by(caused_by(ConnectionResetError()), explicit=False),
    ExceptionGroup("both", [KeyError(), TimeoutError()]),
]


@pytest.mark.parametrize("error", UNKNOWN, ids=repr)
@pytest.mark.parametrize("how", ["recover", "node retry", "effect retry", "loop"])
def test_an_unknown_outcome_is_tried_again_only_by_a_person(error, how):
    bank = Outside(error)
    pay = paying(bank, retry=tries(3) if how == "effect retry" else None)
    if how == "loop":
        graph = Graph(Box, {pay: {None: END, Exception: pay}})
    else:
        graph = only(node(pay, retry=tries(3)) if how == "node retry" else pay)
    run = graph.recover(failed(graph)) if how == "recover" else graph.run(Box())
    assert ([q.in_doubt for q in run.questions], bank.calls) == (["pay"], [250])
    assert [effect.key for effect in run.in_doubt] == ["pay"]
    assert graph.replay(run).status == "paused"
    run = answer(graph, run, "retry")
    assert (run.state.value, bank.calls, run.in_doubt) == (250, [250, 250], [])
    assert graph.replay(run).state == run.state


def test_one_answer_pays_for_one_try():
    bank = Outside(TimeoutError(), TimeoutError())
    graph = only(paying(bank, retry=tries(5)))
    first = graph.run(Box())
    first_id = first.questions[0].id
    second = answer(graph, first, "retry")
    assert (second.questions[0].id != first_id, len(bank.calls)) == (True, 2)
    with pytest.raises(EffectError):
        answer(graph, second, "fail")
    assert (graph.recover(second).status, len(bank.calls)) == ("paused", 2)


@pytest.mark.parametrize("client", ["urllib", "urllib3", "httpx"])
def test_a_retry_after_a_refused_connection_asks_nobody(client):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
    posts = {
        "urllib": lambda: urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url),
        "urllib3": lambda: urllib3.request("POST", url, retries=0),
        "httpx": lambda: httpx2.post(url, trust_env=False),
    }
    run = failed(only(paying(lambda _: posts[client](), retry=tries(3))))
    assert (run.current.effects[0].starts, run.in_doubt) == (3, [])


def test_the_error_reaches_its_edge_and_the_finished_run_still_lists_the_doubt():
    def compensate(state):
        state.value = "refunded"

    pay = paying(Outside(TimeoutError()))
    run = Graph(Box, {pay: {None: END, TimeoutError: compensate}, compensate: END}).run(Box())
    assert (run.status, run.state.value) == ("done", "refunded")
    assert [(e.key, e.arguments) for e in run.store.load(run.id).in_doubt] == [
        ("pay", {"value": 250})
    ]


def test_an_error_is_not_unknown_for_being_raised_while_a_timeout_is_handled():
    backup = Outside(ConnectionRefusedError())

    async def pay(state, ctx):
        try:
            await ctx.effect("first", Outside(TimeoutError()))
        except TimeoutError:
            await ctx.effect("backup", backup, retry=tries(2))

    run = only(pay).run(Box())
    assert (run.status, [effect.key for effect in run.in_doubt]) == ("done", ["first"])


def test_a_timeout_that_an_effect_translates_in_a_handler_stays_unknown():
    def backup():
        try:
            raise TimeoutError
        except TimeoutError:
            raise ValueError("no luck")  # noqa: B904

    async def pay(state, ctx):
        try:
            await ctx.effect("first", Outside(KeyError()))
        except KeyError:
            await ctx.effect("backup", backup)

    assert [effect.key for effect in failed(only(pay)).in_doubt] == ["backup"]


def test_an_effect_decides_for_itself_by_catching_the_error():
    def pay(_):
        try:
            raise TimeoutError
        except TimeoutError:
            raise ValueError("the bank says that it has no such payment") from None

    assert failed(only(paying(pay))).in_doubt == []


def test_a_run_failed_by_a_translated_error_recovers():
    bank, log = Outside(ConnectionRefusedError()), Outside()

    async def pay(state, ctx):
        await ctx.effect("log", log, "begin")
        try:
            await ctx.effect("pay", bank, 250)
        except OSError as error:
            await ctx.effect("alert", log, "alert")
            raise ValueError("the bank is down") from error
        await ctx.effect("thank", log, "thanks")

    graph = only(pay)
    assert graph.recover(failed(graph)).status == "done"
    assert (bank.calls, log.calls) == ([250, 250], ["begin", "alert", "thanks"])


def test_a_retry_with_other_arguments_asks_and_shows_the_first_result():
    bank, mail = Outside("receipt"), Outside(ConnectionRefusedError())

    @node(retry=tries(3))
    async def pay(state, ctx):
        state.value = await ctx.effect("pay", bank, uuid.uuid4().hex)
        await ctx.effect("mail", mail)

    graph = only(pay)
    run = graph.run(Box())
    run = answer(graph, run, {"result": run.questions[0].about["result"]})
    assert (run.state.value, len(bank.calls)) == ("receipt", 1)


@pytest.mark.parametrize("in_child", [False, True])
def test_coming_back_after_an_error_edge_asks_even_under_a_new_node_name(in_child):
    bank, mail = Outside(), Outside(ConnectionRefusedError())
    child = only(paying(bank))

    async def pay(state, ctx):
        await (ctx.call("child", child, Box()) if in_child else ctx.effect("pay", bank, 250))
        await ctx.effect("mail", mail)

    async def back_off(state, ctx):
        await ctx.ask("again", "Again?", answer=bool)

    def build(row, migrations=()):
        return Graph(
            Box, {row: {None: END, OSError: back_off}, back_off: row}, migrations=migrations
        )

    graph = build(node(pay, name="wire"), [Migration(nodes={"pay": "wire"})])
    run = answer(graph, build(pay).run(Box()), True)
    assert "already ran in an earlier visit" in run.questions[0].prompt
    assert (answer(graph, run, {"result": 250}).status, bank.calls) == ("done", [250])


def test_a_loop_whose_visits_finish_asks_nothing():
    bank = Outside()

    async def pay(state, ctx):
        state.count += await ctx.effect("pay", bank, 1)
        return "more" if state.count < 3 else None

    assert Graph(Box, {pay: {"more": pay, None: END}}).run(Box()).state.count == 3


async def directly(ctx, work):
    await work()


async def in_gather(ctx, work):
    await ctx.gather(work(), asyncio.sleep(0))


async def in_task_group(ctx, work):
    async with asyncio.TaskGroup() as group:
        group.create_task(work())


async def in_handler(ctx, work):
    try:
        await ctx.effect("first bank", Outside(ConnectionRefusedError()))
    except OSError:
        await work()


@pytest.mark.parametrize("where", [directly, in_gather, in_task_group, in_handler])
def test_renamed_keys_each_ask_wherever_they_are(where, monkeypatch):
    # A task is given time to come to the old keys, which it never will.
    monkeypatch.setattr("agentgraph.engine.attempt._MOST_PATIENCE", 0.05)
    bank, stem = Outside(), ["wire"]

    async def pay(state, ctx):
        async def work():
            for n in range(2):
                await ctx.effect(f"{stem[0]}:{n}", bank, n)

        await where(ctx, work)
        await ctx.ask("ok", "Close?", answer=bool)

    graph = only(pay)
    run = graph.run(Box())
    stem[0] = "transfer"
    run = answer(graph, run, True)
    for n in range(2):
        assert run.questions[0].about["passed_over"] == f"ctx.effect('wire:{n}')"
        run = answer(graph, run, {"result": n})
    assert (run.status, bank.calls) == ("done", [0, 1])


def test_branches_replay_first_and_nothing_is_emitted_twice():
    order, seen = [], []

    async def work(state, ctx):
        async def branch(name):
            ctx.emit(f"{name} begins {uuid.uuid4()}")
            await ctx.ask(name, "Go?", answer=bool)
            order.append(f"{name} read")
            await ctx.effect(name, order.append, f"{name} paid")
            ctx.emit(f"{name} ends")

        state.count += 1
        await ctx.gather(branch("a"), branch("b"), limit=1)

    graph = only(work)
    run = answer(graph, graph.run(Box()), True, True, on_event=seen.append)
    emitted = sorted(event.data[:6] for event in seen if isinstance(event, Progress))
    assert (run.state.count, emitted) == (1, ["a begi", "a ends", "b begi", "b ends"])
    assert order.index("b read") < order.index("a paid")
    assert sorted(line for line in order if "paid" in line) == ["a paid", "b paid"]


@pytest.mark.parametrize("upset", ["pause in a task", "pause in the body", "refused"])
def test_a_task_group_lets_effects_that_are_under_way_finish(upset):
    booked, flight = [], Outside(ConnectionRefusedError())

    async def book():
        booked.append("begun")
        await asyncio.sleep(0.02)

    @node(retry=tries(2))
    async def trip(state, ctx):
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.effect("hotel", book))
            if upset == "refused":
                group.create_task(ctx.effect("flight", flight))
            elif upset == "pause in a task":
                group.create_task(ctx.ask("ok", "Fly?", answer=bool))
            else:
                await asyncio.sleep(0.005)
                await ctx.ask("ok", "Fly?", answer=bool)

    graph = only(trip)
    run = graph.run(Box())
    assert run.in_doubt == []
    assert ((answer(graph, run, True) if run.questions else run).status, booked) == (
        "done",
        ["begun"],
    )


def test_a_timeout_of_the_nodes_own_still_cuts_an_effect_off():
    async def slow(state, ctx):
        with suppress(TimeoutError):
            await asyncio.wait_for(ctx.effect("slow", asyncio.sleep, 60), 0.02)

    assert [effect.key for effect in only(slow).run(Box()).in_doubt] == ["slow"]


def test_an_effect_that_fails_after_a_run_inside_it_has_acted_is_in_doubt():
    async def pay_then_fail(state, ctx):
        await ctx.effect("pay", Outside(), 250)
        raise KeyError

    run = failed(only(paying(lambda _: only(pay_then_fail).run(Box()))))
    assert [effect.key for effect in run.in_doubt] == ["pay"]


def asking(prompt, **options):
    async def review(state, ctx):
        state.value = await ctx.ask("refund", prompt, answer=bool)

    return only(review, **options)


def test_an_answer_outlives_a_reworded_prompt():
    run = asking("Refund 250?").run(Box())
    with pytest.raises(DriftError, match=r"Migration\(reworded=\['refund'\]\)"):
        answer(asking("Refund $250?"), run, False, by="ada")
    run = asking("Refund $250?", migrations=[Migration(reworded=["refund"])]).recover(run)
    assert (run.state.value, [q.answered_by for q in run.steps[0].questions]) == (False, ["ada"])


def test_an_error_edge_does_not_drop_an_unread_answer():
    down = []

    async def review(state, ctx):
        if down:
            raise down.pop()
        state.value = await ctx.ask("ok", "Pay?", answer=bool)

    graph = Graph(Box, {review: {None: END, OSError: review}})
    run = graph.run(Box())
    down.append(OSError())
    with pytest.raises(DriftError, match="raises OSError without coming to"):
        answer(graph, run, False)
    assert graph.recover(run).state.value is False


def test_a_graph_of_another_name_needs_a_migration():
    run = asking("Drop?", name="staging").run(Box())
    for migrations in ([], [Migration()], [Migration(renamed_from="test")]):
        with pytest.raises(DriftError, match="belongs to staging, and this is production"):
            answer(asking("Drop?", name="production", migrations=migrations), run, True)
    renamed = asking("Drop?", name="production", migrations=[Migration(renamed_from="staging")])
    assert answer(renamed, run, True).status == "done"
