"""Taking samples side by side, and summing them up."""

import json
import statistics
import sys
from contextlib import ExitStack
from dataclasses import dataclass

from tests.benchmarks.processes import BenchmarkError, run_to_first_line, worker
from tests.benchmarks.worker import digest


@dataclass(frozen=True)
class Settings:
    """What the command line chose. `scale` multiplies every size."""

    systems: tuple
    repeats: int
    scale: float = 1

    def size(self, usual):
        return even(usual * self.scale)

    def chosen(self, entries):
        return [entry for entry in entries if entry.system in self.systems]


def even(size):
    """The two-node loop can stop only after an even number of steps."""
    return max(2, int(size) // 2 * 2)


class Samples(list):
    """The samples of one entry, each a dict of measurements."""

    def values(self, name):
        return [sample[name] for sample in self]

    def median(self, name):
        return statistics.median(self.values(name))


def interleave(samplers, repeats):
    """Call each sampler once a round, so that a slow spell of the machine falls on all alike."""
    samples = {key: Samples() for key in samplers}
    order = list(samplers)
    for _ in range(repeats):
        for key in order:
            samples[key].append(samplers[key]())
        order = order[1:] + order[:1]
    return samples


def measure(cases, expected, repeats, **request):
    """Samples by case, which is an entry and a size. Each case has a warmed-up process."""
    with ExitStack() as stack:

        def warmed_up(entry, size):
            print(f"{entry.function}: {entry.label}, size {size:,}", file=sys.stderr)
            sample = stack.enter_context(worker(entry))
            sample(**{**request, "size": even(min(size / 2, 100)), "rounds": 1})
            wanted = digest(expected(size))

            def checked():
                measured = sample(size=size, **request)
                check_result(entry, measured["result"], wanted)
                return measured

            return checked

        return interleave({case: warmed_up(*case) for case in cases}, repeats)


def measure_new_processes(cases, expected, repeats):
    """Like `measure`, but each sample is a whole process: import, build and run."""

    def warmed_up(entry, size):
        program = (
            "from {module} import {function} as workload; from tests.benchmarks.job import Job; "
            "steps = workload(Job({size}), **{options}); print(next(steps)(), flush=True)"
        ).format(size=size, **entry.address)

        def checked():
            line, cost = run_to_first_line("-c", program)
            check_result(entry, json.loads(line), expected(size))
            return cost

        checked()  # Fills the bytecode and disk caches.
        return checked

    return interleave({case: warmed_up(*case) for case in cases}, repeats)


def check_result(entry, result, wanted):
    if result != wanted:
        raise BenchmarkError(f"{entry.label} reached the wrong result in {entry.function}.")
