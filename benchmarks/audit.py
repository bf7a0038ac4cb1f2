"""`audit` on generated models: misses, false alarms, undecided cases, and time."""

import argparse
import resource
import time
from collections import Counter

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import reparam
from benchmarks.hand_written import generate


def run(seed):
    """The case, its report, and the seconds taken."""
    case = generate(seed)
    arguments, start = case.build(f"<case {seed}>"), time.perf_counter()
    report = reparam.audit(jax.random.key(seed), **arguments)
    return case, report, time.perf_counter() - start


def outcome(case, report):
    if report.status == "undecided":
        return "undecided"
    return (
        "right" if report.ok == (case.fault is None) else "missed" if report.ok else "false alarm"
    )


def generated(first, count):
    counts, times, fixes = Counter(), [], Counter()
    for seed in range(first, first + count):
        case, report, seconds = run(seed)
        counts[case.kind, "faulty" if case.fault else "sound", outcome(case, report)] += 1
        fixes.update(finding.fix.startswith("numpyro.factor(") for finding in report.findings)
        times.append(seconds)
        if outcome(case, report) in ("missed", "false alarm"):
            print(
                f"Case {seed}, with the fault {case.fault}:\n{case.source}\n{report}\n", flush=True
            )
        if seed % 20 == 0:
            jax.clear_caches()
    for key in sorted(counts):
        print(*key, counts[key], sep=", ")
    print(dict(Counter(key[1:] for key in counts.elements())))
    print(f"{fixes[True]} of {fixes.total()} findings have a factor to paste.")
    print(f"Seconds: median {np.median(times):.1f}, longest {max(times):.1f}.")


def large(rows):
    y = np.random.default_rng(0).lognormal(8, 0.5, rows)

    def box_cox():
        power = numpyro.sample("power", dist.Normal())
        mean = numpyro.sample("mean", dist.Normal(0, 10))
        numpyro.sample("z", dist.Normal(mean, 1), obs=(y**power - 1) / power)

    start = time.perf_counter()
    status = reparam.audit(jax.random.key(0), box_cox).status
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{rows:,} rows: {status} in {time.perf_counter() - start:.1f} s, {megabytes:.0f} MB.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--precision", default="32", choices=("32", "64"))
    parser.add_argument("--rows", type=int, help="time one Box-Cox model of this size instead")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", options.precision == "64")
    large(options.rows) if options.rows else generated(options.first, options.count)


if __name__ == "__main__":
    main()
