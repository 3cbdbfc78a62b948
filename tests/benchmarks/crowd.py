"""Many agents on one store. A store in memory shows how much of the lag is not the disk's."""

from tests.benchmarks import job
from tests.benchmarks.entries import at_scale
from tests.benchmarks.markdown import number, section, spread, table, verdict
from tests.benchmarks.measuring import measure
from tests.benchmarks.processes import count_fsyncs, model_server

RUNS = 200
MODEL_SECONDS = 0.2
STORES = {
    "SQLite": at_scale("crowd", durable=True),
    "SQLite, with the garbage collector off": at_scale("crowd", durable=True, collects=False),
    "memory": at_scale("crowd", durable=False),
}


def expected(size):
    return [job.answer(job.FEW_TURNS)] * size


def report(settings):
    size = settings.size(RUNS)
    with model_server(MODEL_SECONDS) as url:
        cases = [(entry, size) for entry in STORES.values()]
        results = measure(cases, expected, settings.repeats, url=url)
        fsyncs = count_fsyncs(STORES["SQLite"], size=size, url=url)
    rows = [
        {
            "Store": store,
            "Wall time": spread(samples, "wall", "s"),
            "CPU time": spread(samples, "cpu", "s"),
            "Worst lag of the event loop": spread(samples, "lag", "ms"),
            "Median lag": spread(samples, "usual_lag", "ms"),
        }
        for store, samples in zip(STORES, results.values(), strict=True)
    ]
    effects = results[STORES["SQLite"], size].median("effects")
    sharing = "Counting fsyncs needs strace."
    if fsyncs is not None:
        sharing = (
            f"A further run on SQLite, under strace, made {fsyncs:,} fsyncs for {effects:,.0f} effects: "
            f"{number(fsyncs / effects)} an effect, the store's creation included. "
            f"Fewer fsyncs than effects: {verdict(fsyncs < effects)}."
        )
    title = f"{size} concurrent agent runs of {job.FEW_TURNS} turns, on a {MODEL_SECONDS} s model"
    return section(title, table(rows), sharing)
