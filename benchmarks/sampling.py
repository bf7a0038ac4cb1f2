"""reparam.nuts beside its peers: a table and a plot. Each run is a new process, so times are cold.

Finished runs are kept in the results file and not repeated.
"""

import argparse
import importlib.util
import json
import subprocess
import sys
from itertools import product
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from benchmarks.samplers import MODELS, SAMPLERS, SETS


def collect(options, models):
    path = Path(options.results)
    rows = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    rows = [row for row in rows if row["precision"] == options.precision]
    done = {(row["seed"], row["sampler"], row["model"]) for row in rows}
    for seed, model, sampler in product(range(options.seeds), models, options.samplers):
        if (seed, sampler, model) in done or model not in (SAMPLERS[sampler][1] or MODELS):
            continue
        arguments = [model, sampler, str(seed), options.posteriordb, options.precision]
        command = [sys.executable, "-m", "benchmarks.sample_once", *arguments, options.beside]
        cap = None if sampler in ("reparam", "beside") else options.cap
        try:
            run = subprocess.run(command, capture_output=True, text=True, timeout=cap)
        except subprocess.TimeoutExpired:
            capped = {"model": model, "sampler": sampler, "seed": seed, "cap": cap}
            line = json.dumps(capped | {"precision": options.precision})
            run = subprocess.CompletedProcess(command, 0, line)
        if run.returncode:
            print(f"{sampler} failed on {model}: {run.stderr.strip()[-200:]}", file=sys.stderr)
            continue
        line = run.stdout.splitlines()[-1]
        print(line, file=sys.stderr)
        with path.open("a") as file:
            print(line, file=file)
        rows.append(json.loads(line))
    return pd.DataFrame([row for row in rows if row["model"] in models])


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(np.maximum(values, 1e-9)))))


def report(runs, figure):
    for sampler, capped in runs[runs.seconds.isna()].groupby("sampler"):
        print(f"{sampler} hit the cap of {capped.cap.max():.0f} s on:", *capped.model.unique())
    runs = runs[runs.seconds.notna()].copy()
    runs["ESS per 1,000 gradients"] = 1000 * runs.ess / runs.gradients
    runs["ESS per 1,000 gradients, with warm-up"] = (
        1000 * runs.ess / (runs.gradients + runs.warmup_gradients)
    )
    runs["ESS per second, cold"] = runs.ess / runs.seconds

    def table(column, summary):
        wide = runs.pivot_table(column, "model", "sampler", summary)
        return wide.loc[[m for m in MODELS if m in wide.index], [s for s in SAMPLERS if s in wide]]

    def show(title, wide, digits="{:.3g}"):
        print(f"\n{title}\n{wide.to_string(float_format=digits.format, na_rep='')}")

    metrics = [column for column in runs if column.startswith("ESS")]
    panels, axes = plt.subplots(1, 3, figsize=(13, 6), sharey=True, layout="constrained")
    colours = dict(zip(SAMPLERS, plt.color_sequences["petroff10"]))
    for metric, axis in zip(metrics, axes):
        wide = table(metric, geometric_mean)
        for sampler, marker in zip(wide, "Dos^vP*X<>"):
            style = (
                {"color": "black", "zorder": 3}
                if sampler == "reparam"
                else {"color": colours[sampler]}
            )
            axis.plot(wide[sampler], wide.index, marker, label=sampler, **style)
        axis.set(xscale="log", xlabel=metric)
        axis.grid(axis="y", alpha=0.3)
        peers = [s for s in wide if s not in ("reparam", "beside")]
        rivals = {
            "the best peer": peers,
            "default NUTS": ["nuts"],
            "the other checkout": ["beside"],
        }
        for label, rival in rivals.items():
            if rival and {"reparam", *rival} <= set(wide):
                ratio = (wide["reparam"] / wide[rival].max(axis=1)).dropna()
                metric += (
                    f"\n  ratio to {label} on the {len(ratio)} models that it finished: geometric "
                    f"mean {geometric_mean(ratio):.2f}, least {ratio.min():.2f} ({ratio.idxmin()})"
                )
        show(metric, wide)
    axes[0].invert_yaxis()
    panels.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=9)
    panels.savefig(figure, dpi=110)
    show("Seconds", table("seconds", "mean"))
    show("Peak GB", table("memory", "max"))
    show("Share of runs called healthy", table("healthy", lambda x: x.astype(float).mean()))
    show("Most divergences", table("divergences", "max"), "{:.0f}")
    show("Largest R-hat", table("r_hat", "max"), "{:.3f}")
    show("Largest error in a known moment, in Monte Carlo errors", table("error", "max"))


def main():
    installed = [s for s in SAMPLERS if "nutpie" not in s or importlib.util.find_spec("nutpie")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posteriordb", default="", help="a clone of posteriordb")
    parser.add_argument("--models", nargs="+", default=["small"], choices=[*SETS, *MODELS])
    parser.add_argument(
        "--samplers", nargs="*", default=[s for s in installed if s != "beside"], choices=SAMPLERS
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cap", type=float, help="seconds after which a peer is stopped")
    parser.add_argument("--beside", default=".", help="the checkout for the sampler 'beside'")
    parser.add_argument("--precision", default="64", choices=("32", "64"))
    parser.add_argument("--results", default="sampling.jsonl")
    parser.add_argument("--figure", default="sampling.png")
    options = parser.parse_args()
    models = [model for name in options.models for model in SETS.get(name, [name])]
    report(collect(options, list(dict.fromkeys(models))), options.figure)


if __name__ == "__main__":
    main()
