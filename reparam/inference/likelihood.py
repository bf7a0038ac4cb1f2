"""Which of a model's terms are data, so that LOO covers all of them or the user is told."""

from typing import NamedTuple

from reparam.target.structure import Structure


class Likelihood(NamedTuple):
    """The sites of `log_likelihood`, what it lacks, and whether that looks like data."""

    sites: list[str]
    note: str = ""
    partial: bool = False


def find_likelihood(structure: Structure, summed_out: set[str]) -> Likelihood:
    """A factor is data, such as censored rows, if one of its plates holds no latent."""
    sites = structure.sites
    with_latents = {f.name for name in structure.names("latent") for f in sites[name].frames}
    data = [
        name
        for name, site in sites.items()
        if site.kind == "observed"
        or (site.kind == "factor" and {frame.name for frame in site.frames} - with_latents)
    ]
    if hidden := [name for name in data if summed_out & (sites[name].parents | sites[name].inputs)]:
        return Likelihood(
            [],
            f"log_likelihood is left out: {', '.join(hidden)} has no term for each row once the "
            "discrete latents are summed out. Use a mixture distribution to get one.",
        )
    if unclear := [n for n in structure.names("factor") if n not in data and sites[n].parents]:
        return Likelihood(
            data,
            f"log_likelihood, and so LOO, leaves out the factor {', '.join(unclear)}. If that is "
            "data, give it one term for each row, in a plate that holds no latent.",
            bool(data) and any(sites[name].reads_data for name in unclear),
        )
    return Likelihood(data)
