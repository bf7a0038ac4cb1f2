"""Which of a model's terms are data, so that LOO covers all of them or is told what it lacks."""

from reparam.target.structure import Structure


def data_terms(structure: Structure) -> tuple[list[str], list[str]]:
    """The sites of `log_likelihood`, and the factors that may be either data or a prior.

    A factor is data, such as censored rows, if one of its plates holds no latent.
    """
    sites = structure.sites
    with_latents = {f.name for name in structure.names("latent") for f in sites[name].frames}
    data = [
        name
        for name, site in sites.items()
        if site.kind == "observed"
        or (site.kind == "factor" and {frame.name for frame in site.frames} - with_latents)
    ]
    return data, [n for n in structure.names("factor") if n not in data and sites[n].parents]
