"""Run by test_devices.py: `python -m tests.on_devices [ADDRESS PROCESS]`. Prints a line of JSON."""

import json
import sys

import jax

jax.config.update("jax_num_cpu_devices", 1 if sys.argv[1:] else 3)
if sys.argv[1:]:
    address, process = sys.argv[1:]
    jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address)


def main():
    import numpy as np
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import MCMC

    import reparam
    from reparam import devices
    from tests.helpers import KEY, run_nuts

    def counts():
        numpyro.sample(
            "y", dist.Poisson(numpyro.sample("x", dist.Gamma(3, 1))), obs=np.array([2, 4])
        )

    model = reparam.apply(counts, {"x": "log"})
    if not sys.argv[1:]:
        # One process would share a CPU between threads.
        devices.on_accelerator = lambda: True
    where = devices.spread(lambda _: jax.lax.axis_index("calls"), 0)([(0,)] * 4)
    report = reparam.calibrate(KEY, model, num_replications=100, progress_bar=False)
    result = {
        "devices": [int(index) for index in where],
        "nuts": reparam.nuts(KEY, model, progress_bar=False)["posterior"]["x"].values.tolist(),
        "ranks": report.ranks["x"].tolist(),
        "calibrated": report.ok,
    }
    if not sys.argv[1:]:
        mcmc = run_nuts(model, draws=1000, chains=3, method="parallel")
        result["parallel"] = reparam.to_arviz(mcmc)["posterior"]["x"].values.tolist()
        mcmc = MCMC(reparam.NUTS(model), num_warmup=50, num_samples=1000, num_chains=3)
        mcmc.run(KEY)
        result["kernel"] = mcmc.get_samples(group_by_chain=True)["x"].tolist()
        last = jax.devices()[-1]
        with jax.default_device(last):
            run = devices.spread(lambda x: x + 1, 0.0)
            assert run([(0.0,), (1.0,)]) == [1, 2]
            (compiled,) = run.program.compiled.result().runtime_executable().local_devices()
            result["default_device"] = compiled.id
            result["nuts_there"] = reparam.nuts(KEY, model, progress_bar=False)["posterior"][
                "x"
            ].values.tolist()
    print(json.dumps(result))


if __name__ == "__main__":
    main()
