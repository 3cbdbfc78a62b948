"""The plot of CPU time a step against the length of the run."""

from collections import defaultdict
from itertools import cycle

from tests.benchmarks.entries import SYSTEMS
from tests.benchmarks.markdown import UNITS, section
from tests.benchmarks.measuring import measure
from tests.benchmarks.workloads import WORKLOADS

PANELS = {
    "loop": ("Two-node loop, in memory", (100, 1_000, 10_000)),
    "history": ("Each step adds 1 KB, on SQLite", (30, 100, 300, 1_000)),
}
LINE_STYLES = ("-", "--", ":", "-.")
MOST_REPEATS = 3


def report(settings, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5.5), layout="constrained")
    for axes, (name, (title, lengths)) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        sizes = [settings.size(length) for length in lengths]
        _draw(axes, sizes, _costs(WORKLOADS[name], sizes, settings))
        axes.set(title=title, xlabel="Steps in the run", ylabel="CPU time a step (µs)")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
    return section("Cost a step against run length", f"![CPU time a step]({path})")


def _costs(workload, sizes, settings):
    costs = defaultdict(list)
    for size in sizes:
        cases = [(entry, size) for entry in settings.chosen(workload.entries)]
        results = measure(cases, workload.expected, min(settings.repeats, MOST_REPEATS))
        for (entry, _), samples in results.items():
            costs[entry].append(samples.median("cpu") / size / UNITS["µs"])
    return costs


def _draw(axes, sizes, costs):
    """A colour for each system, and a line style for each of its variants."""
    from matplotlib import colormaps

    styles = defaultdict(lambda: cycle(LINE_STYLES))
    colours = dict(
        zip(SYSTEMS, colormaps["tab10"].colors + colormaps["Dark2"].colors[::-1], strict=False)
    )
    for entry, values in costs.items():
        colour, style = colours[entry.system], next(styles[entry.system])
        axes.loglog(sizes, values, style, color=colour, marker=".", label=entry.label)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=2, fontsize=8, frameon=False)
