import asyncio

import pytest
from tenacity import retry_if_result

from agentgraph import (
    END,
    Context,
    EffectError,
    Graph,
    GraphError,
    InDoubtError,
    Migration,
    RefusedError,
    ReplayError,
    State,
    StepLimitError,
    load_run,
    node,
)
from agentgraph.testing import run_graph
from tests.kit import Box, Outside, answer, only, tries
from tests.testing.shop import Bank, Order, Receipt, build, pay, review, shop, triage


def paid(*errors):
    return run_graph(shop, Order(), deps=Bank(*errors), answers={"ok": True})


def failed(verb, *args, **options):
    with pytest.raises(Exception) as raised:
        verb(*args, **options)
    return raised.value.run


def divergence(graph, run):
    with pytest.raises(ReplayError) as raised:
        graph.replay(run)
    return raised.value


@pytest.mark.parametrize("bank", [None, Bank()])
def test_repeats_a_run_and_touches_nothing(bank):
    run = answer(shop, shop.run(Order(), deps=Bank()), True, deps=Bank())
    run.store.export(run.id, "run.jsonl")
    again = shop.replay(load_run("run.jsonl"), deps=bank)
    assert (again.status, again.path) == ("done", ["triage", "review", "pay"])
    assert again.state == Order(receipt=Receipt(number=1), notes=["seen"])
    assert bank is None or bank.paid == []
    assert len(run.store.runs()) == 1


def test_the_async_twin():
    assert asyncio.run(shop.areplay(paid())).state.receipt.number == 1


def test_takes_a_run_not_an_id():
    with pytest.raises(GraphError, match=r"store\.load\(id\)"):
        shop.replay("0123")


def test_another_edge():
    error = divergence(build(triage=node(lambda order: "spam", name="triage")), paid())
    assert (error.step, error.node) == (0, "triage")
    assert "step 0: triage took another edge" in str(error)
    assert '-  "edge": "valid",' in error.diff and '+  "edge": "spam",' in error.diff


def test_another_state():
    def triage(order):
        order.notes.append("read")
        return "valid"

    error = divergence(build(triage=triage), paid())
    assert "left another state" in str(error)
    assert '-    "seen"\n+    "read"' in error.diff


def test_another_question():
    async def review(order, ctx):
        return "yes" if await ctx.ask("ok", "Sure?", answer=bool) else "no"

    error = divergence(build(review=review), paid())
    assert (error.step, error.node) == (1, "review")
    assert '+  "prompt": "Sure?"' in error.diff


def test_a_question_that_is_left_out():
    error = divergence(build(review=node(lambda order: "yes", name="review")), paid())
    assert "left out the recorded question 'ok'" in str(error)


@pytest.mark.parametrize(
    ("key", "amount", "message"),
    [("pay", 6, '-  "amount": 5\n+  "amount": 6'), ("tip", 5, "'tip', which was not recorded")],
)
def test_another_effect_which_the_node_cannot_hide(key, amount, message):
    async def pay(order, ctx):
        try:
            await ctx.effect(key, ctx.deps.pay, amount)
        except BaseException:
            order.receipt = Receipt(number=1)

    assert message in str(divergence(build(pay=pay), paid()))


def test_a_change_at_the_end_of_a_long_text_is_shown():
    def sender(end):
        async def send(box, ctx):
            await ctx.effect("send", Outside(), "word " * 500 + end)

        return only(send)

    assert "dog" in divergence(sender("dog"), sender("cat").run(Box())).diff


def test_a_changed_secret_is_named_but_not_shown():
    def sender(token):
        async def send(box, ctx):
            await ctx.effect("send", lambda token: None, token)

        return only(send)

    assert "the journal masks" in divergence(sender("new"), sender("old").run(Box())).diff


def test_a_result_that_no_longer_fits():
    def charge(amount) -> int: ...

    async def pay(order, ctx):
        await ctx.effect("pay", charge, 5)

    assert "cannot use the recorded result" in str(divergence(build(pay=pay), paid()))


def test_a_new_exception():
    error = divergence(build(review=node(lambda order: {}["x"], name="review")), paid())
    assert "step 1: review raised KeyError: 'x'" in str(error)
    assert isinstance(error.__cause__, KeyError)


def test_a_paused_run_pauses_again():
    run = shop.run(Order(), deps=Bank())
    again = shop.replay(run)
    assert (again.status, again.questions[0].id) == ("paused", run.questions[0].id)
    hasty = build(review=node(lambda order: "no", name="review"))
    assert "finished, but the recording stops here: it is paused" in str(divergence(hasty, run))


def test_a_pause_on_fewer_questions_diverges():
    def asker(*keys):
        async def ask(box, ctx):
            await ctx.gather(*(ctx.ask(key, "?", answer=bool) for key in keys))

        return only(ask)

    assert "question 'b'" in str(divergence(asker("a"), asker("a", "b").run(Box())))


def test_a_failed_run_fails_again_in_the_same_way():
    def raiser(error):
        def work(box):
            raise error

        return only(work)

    run = failed(raiser(ValueError("bad")).run, Box())
    again = raiser(ValueError("bad")).replay(run)
    assert (again.status, str(again.error)) == ("failed", "ValueError: bad")
    assert "ValueError: worse" in divergence(raiser(ValueError("worse")), run).diff
    mended = only(node(lambda box: None, name="work"))
    assert "stops here: ValueError: bad" in str(divergence(mended, run))


def test_runs_that_the_engine_stopped():
    looping = Graph(Box, {(spin := lambda box: "again"): {"again": spin, "stop": END}})
    with pytest.raises(StepLimitError) as raised:
        looping.run(Box(), max_steps=3)
    assert len(looping.replay(raised.value.run).steps) == 3
    mislabelled = only(lambda box: "oops")
    assert mislabelled.replay(failed(mislabelled.run, Box())).error.name == "GraphError"


def test_a_cancelled_run_stops_where_it_did():
    again = shop.replay(run_graph(shop, Order(), stop_before=review))
    assert (again.status, again.path) == ("cancelled", ["triage"])


def test_retries_are_played_and_a_lost_policy_diverges():
    run = paid(*map(RefusedError, "ab"))
    assert [str(f) for f in shop.replay(run).steps[2].failures] == [
        f"RefusedError: {text}" for text in "ab"
    ]
    assert "pay raised RefusedError: b" in str(
        divergence(build(pay=node(pay, retry=tries(2))), run)
    )


def test_an_effects_own_retries():
    outside = Outside(ConnectionRefusedError(), "ok")

    async def fetch(box, ctx):
        box.value = await ctx.effect("get", outside, retry=tries(2))

    again = only(fetch).replay(only(fetch).run(Box()))
    assert (again.state.value, again.steps[0].effects[0].starts, len(outside.calls)) == ("ok", 2, 2)


def test_an_error_edge():
    run = paid(*map(ConnectionRefusedError, "abc"))
    assert shop.replay(run).state.notes == ["seen", "sorry: c"]
    fork = shop.fork(run, at=3, deps=Bank())
    assert shop.replay(fork).state.notes == ["seen", "sorry: c"]


def test_a_recovered_run():
    run = shop.recover(failed(paid, *map(RefusedError, "abc")), deps=Bank())
    assert shop.replay(run).state.receipt.number == 1


def test_a_fork_and_a_run_that_follows_another():
    first = paid()
    fork = answer(
        shop, shop.fork(first, at=1, changes={"amount": 9}, deps=Bank()), True, deps=Bank()
    )
    assert (shop.replay(fork).path, shop.replay(fork).state.amount) == (["review", "pay"], 9)
    later = shop.run(Order(amount=0, notes=["seen"]), deps=Bank(), after=first)
    assert shop.replay(later.store.load(later.id)).state.notes == ["seen", "seen"]


def test_an_effect_in_doubt():
    async def send(box, ctx):
        box.value = await ctx.effect("send", Outside(InDoubtError()), retry=tries(2))

    graph = only(send)
    assert graph.replay(graph.run(Box())).questions[0].in_doubt == "send"
    assert graph.replay(answer(graph, graph.run(Box()), {"result": 3})).state.value == 3
    with pytest.raises(EffectError) as raised:
        answer(graph, graph.run(Box()), "fail")
    assert graph.replay(raised.value.run).error.name == "EffectError"


def test_timeouts():
    async def hang(box, ctx):
        await ctx.effect("hang", asyncio.sleep, 3600, idempotent=True)

    async def give_up(box, ctx):
        try:
            await asyncio.wait_for(hang(box, ctx), 0.01)
        except TimeoutError:
            box.value = "late"

    strict = only(node(hang, timeout=0.01))
    assert "longer than its timeout" in str(strict.replay(failed(strict.run, Box())).error)
    assert only(give_up).replay(only(give_up).run(Box())).state.value == "late"


def test_concurrent_effects_end_in_their_recorded_order():
    async def race(box, ctx):
        done = {name: asyncio.Event() for name in "abc"}

        async def work(name, after):
            if after:
                await done[after].wait()

        async def branch(name, after):
            await ctx.effect(name, work, name, after)
            box.items.append(name)
            done[name].set()

        await ctx.gather(branch("a", "c"), branch("b", None), branch("c", "b"))

    assert only(race).replay(only(race).run(Box())).state.items == ["b", "c", "a"]


def parent_of(child, amounts=(1, 2)):
    async def both(box, ctx: Context[Bank]):
        calls = (ctx.call(f"order {i}", child, Order(amount=n)) for i, n in enumerate(amounts))
        box.items = [order.amount for order in await ctx.gather(*calls)]

    return only(both, deps=Bank)


def test_children():
    answers = {"order 0/ok": False, "order 1/ok": True}
    run = run_graph(parent_of(shop), Box(), deps=Bank(), answers=answers)
    again = parent_of(shop).replay(run)
    assert [len(child.steps) for child in again.steps[0].children] == [2, 3]

    def message(graph):
        return str(divergence(graph, run))

    broken = build(pay=node(lambda order: 1 / 0, name="pay"))
    assert "step 0, child 'order 1', step 2: pay raised ZeroDivision" in message(parent_of(broken))
    assert "was given another state" in message(parent_of(shop, (1, 3)))
    assert "left out the recorded child 'order 1'" in message(parent_of(shop, (1,)))
    assert "child 'order 2', which was not recorded" in message(parent_of(shop, (1, 2, 3)))


def test_a_node_that_the_run_never_reached_may_go():
    run = shop.run(Order(amount=0), deps=Bank())
    assert Graph(Order, {triage: {"valid": END, "spam": END}}).replay(run).path == ["triage"]
    assert "is where the recording has triage" in str(divergence(only(pay, Order, deps=Bank), run))


def test_new_fields_and_migrations():
    class Wider(Box):
        extra: int = 3

    class Renamed(State):
        total: int = 0

    def count(box):
        box.count += 1

    def add(state):
        state.total += 1

    run = only(count).run(Box())
    assert only(count, Wider).replay(run).state == Wider(count=1)
    migration = Migration(state=lambda old: {"total": old["count"]}, nodes={"count": "add"})
    assert only(add, Renamed, migrations=[migration]).replay(run).state.total == 1
    idle = only(node(lambda state: None, name="add"), Renamed, migrations=[migration])
    assert '-  "total": 1' in divergence(idle, run).diff


def test_a_run_that_was_resumed_under_new_code():
    migrations = [Migration(nodes={"triage": "sort", "review": "check"})]
    today = build(node(triage, name="sort"), node(review, name="check"), migrations=migrations)
    run = answer(today, shop.run(Order(), deps=Bank()), True, deps=Bank())
    assert today.replay(run).path == ["sort", "check", "pay"]


def test_a_limited_gather_that_failed_begins_no_more_than_it_did():
    async def work(box, ctx):
        has_failed = asyncio.Event()

        async def job(number):
            if number == 1:
                has_failed.set()
                raise KeyError(number)
            await has_failed.wait()

        await ctx.gather(*(ctx.effect(str(n), job, n) for n in range(5)), limit=2)

    graph = Graph(Box, {work: {None: END, KeyError: END}})
    [step] = graph.replay(graph.run(Box())).steps
    assert (step.edge, [effect.key for effect in step.effects]) == ("KeyError", ["0", "1"])


def test_results_that_a_policy_rejected():
    outside, policy = Outside(None, 4), tries(2, retry=retry_if_result(lambda got: got is None))

    async def poll(box, ctx):
        box.value = await ctx.effect("poll", outside, read_only=True, retry=policy)

    assert only(poll).replay(only(poll).run(Box())).state.value == 4


def test_an_argument_may_become_a_keyword():
    async def pay(order, ctx):
        order.receipt = await ctx.effect("pay", ctx.deps.pay, amount=order.amount)

    assert build(pay=pay).replay(paid()).state.receipt.number == 1
