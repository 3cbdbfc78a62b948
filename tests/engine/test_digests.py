"""An effect's digest follows its arguments' values, and nothing else about them."""

from dataclasses import dataclass

from agentgraph.support.memo import Memo
from tests.kit import Box, only


def effects_of(make, times):
    async def work(state, ctx):
        for turn in range(times):
            await ctx.effect(f"send-{turn}", lambda value: None, make(turn))

    return only(work).run(Box()).steps[0].effects


def test_the_order_of_keys_does_not_count():
    first, second = effects_of([{"a": 1, "b": 2}, {"b": 2, "a": 1}].__getitem__, 2)
    assert first.digest == second.digest


def test_a_dataclass_that_was_edited_has_a_new_digest():
    @dataclass
    class Counter:
        count: int = 0

    def edited(turn):
        counter.count = turn
        return counter

    counter = Counter()
    assert len({effect.digest for effect in effects_of(edited, 2)}) == 2


def test_a_memo_forgets_a_dead_object_whose_address_another_may_take():
    memo, source = Memo(), Box()
    address = id(source)
    memo.remember(source, "form")
    assert memo.by_id(address) == "form"
    del source
    assert memo.by_id(address) is None
