"""Random models, written out as a user would write them, with a Jacobian fault or with none.

Each is Python source, with its terms from the tables below and not from the package.
"""

import linecache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy import stats
from numpyro.distributions import constraints

FAULTS = ("missing", "doubled", "wrong_sign", "partial", "no_log")


class Map(NamedTuple):
    """`value` and `log_slope` are formulas in `{x}`, and may use the result `{y}` and a number `{c}`."""

    source: str
    target: str
    value: str
    log_slopes: tuple[str, ...]
    numbers: tuple[float, ...] = (0,)


MAPS = [
    Map("real", "positive", "jnp.exp({x})", ("{x}", "jnp.log({y})")),
    Map("real", "positive", "10.0 ** {x}", ("{x} * jnp.log(10.0)", "jnp.log({y})")),
    Map("real", "positive", "jax.nn.softplus({x})", ("jax.nn.log_sigmoid({x})", "-jax.nn.softplus(-{x})")),
    Map("real", "positive", "jnp.log1p(jnp.exp({x}))", ("{x} - {y}",)),
    Map("real", "unit", "jax.nn.sigmoid({x})", ("jnp.log({y}) + jnp.log1p(-{y})", "-jax.nn.softplus({x}) - jax.nn.softplus(-{x})")),
    Map("real", "unit", "1 / (1 + jnp.exp(-{x}))", ("jnp.log({y} * (1 - {y}))",)),
    Map("real", "unit", "(jnp.tanh({x}) + 1) / 2", ("jnp.log1p(-jnp.tanh({x}) ** 2)",)),
    Map("real", "unit", "jax.scipy.special.ndtr({x})", ("-0.5 * {x} ** 2",)),
    Map("real", "real", "jnp.sinh({x})", ("jnp.log(jnp.cosh({x}))",)),
    Map("real", "real", "{x} + {x} ** 3", ("jnp.log1p(3 * {x} ** 2)",)),
    Map("real", "real", "{x} / {c}", (), (1e-4, 0.3, 250.0, 1e5)),
    Map("positive", "positive", "{x} ** {c}", ("({c} - 1) * jnp.log({x})",), (-2, -1, -0.5, 0.5, 2, 3)),
    Map("positive", "positive", "1 / {x}", ("-2 * jnp.log({x})",)),
    Map("positive", "positive", "jnp.sqrt({x})", ("-0.5 * jnp.log({x})",)),
    Map("positive", "positive", "jnp.log1p({x})", ("-jnp.log1p({x})",)),
    Map("positive", "positive", "{x} / {c}", (), (1e-5, 7.0, 8267.0)),
    Map("positive", "real", "jnp.log({x})", ("-jnp.log({x})",)),
    Map("positive", "unit", "jnp.exp(-{x})", ("-{x}",)),
    Map("positive", "unit", "{x} / (1 + {x})", ("-2 * jnp.log1p({x})",)),
    Map("unit", "positive", "-jnp.log({x})", ("-jnp.log({x})",)),
    Map("unit", "positive", "{x} / (1 - {x})", ("-2 * jnp.log1p(-{x})",)),
    Map("unit", "real", "jax.scipy.special.logit({x})", ("-jnp.log({x}) - jnp.log1p(-{x})",)),
    Map("unit", "unit", "{x} ** {c}", ("({c} - 1) * jnp.log({x})",), (0.5, 2)),
]  # fmt: skip
SUPPORTS = {"real": "real", "positive": "positive", "unit": "unit_interval"}
# For a value of size about `{s}`: NumPyro's form, and that of jax.scipy.stats.
PRIORS = {
    "real": [("dist.Normal(0, {s})", "stats.norm.logpdf({x}, 0, {s})"), ("dist.Normal(3 * {s}, {s})", "stats.norm.logpdf({x}, 3 * {s}, {s})"),
             ("dist.StudentT(4, 0, {s})", "stats.t.logpdf({x}, 4, 0, {s})"), ("dist.Gumbel({s}, {s})", None)],
    "positive": [("dist.Gamma(3, 2 / {s})", "stats.gamma.logpdf({x}, 3, scale={s} / 2)"), ("dist.HalfNormal({s})", None), ("dist.HalfCauchy({s})", None),
                 ("dist.LogNormal(jnp.log({s}), 0.5)", None), ("dist.InverseGamma(3, {s})", None), ("dist.Exponential(1 / {s})", "stats.expon.logpdf({x}, scale={s})"),
                 ("dist.Weibull({s}, 1.5)", None)],
    "unit": [("dist.Beta(2, 5)", "stats.beta.logpdf({x}, 2, 5)"), ("dist.Beta(0.7, 0.7)", None), ("dist.Beta(40, 3)", None), ("dist.Uniform(0, 1)", None)],
}  # fmt: skip


class Case(NamedTuple):
    """`source` defines `model`, and `natural` if the case has a reference."""

    kind: str
    fault: str | None
    source: str
    data: dict[str, np.ndarray]
    as_arguments: bool

    def build(self, name):
        """The keyword arguments of `reparam.audit`, with the source compiled as the file `name`."""
        linecache.cache[name] = (len(self.source), None, self.source.splitlines(True), name)
        space = {"jax": jax, "jnp": jnp, "np": np, "numpyro": numpyro, "dist": dist, "stats": stats}
        space |= {"constraints": constraints} | ({} if self.as_arguments else self.data)
        exec(compile(self.source, name, "exec"), space)
        arguments = self.data if self.as_arguments else {}
        return {
            "model": space["model"],
            "reference": space.get("natural"),
            "model_kwargs": arguments,
        }


class Writer:
    """The lines of one model, and of its natural form."""

    def __init__(self, rng, fault):
        # The fault has a stream of its own, so that it changes nothing else.
        (self.faults,), self.rng, self.fault = rng.spawn(1), rng, fault
        self.style = self.pick(["sites", "sites", "factors", "one_factor", "target", "scipy"])
        self.lines, self.natural, self.data, self.pending = [], [], {}, []

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def scale(self):
        return float(f"{10 ** self.rng.uniform(-6, 6):.2g}")

    def both(self, line):
        self.lines.append(line)
        self.natural.append(line)

    def flat(self, name, support="real", shape=()):
        law = f"dist.ImproperUniform(constraints.{SUPPORTS[support]}, (), {shape})"
        if support == "real" and self.rng.random() < 0.3:
            law = f"dist.Normal().expand({shape}).mask(False)"
        self.lines.append(f'{name} = numpyro.sample("{name}", {law})')

    def density(self, name, law, value, scipy=None, *, keep=False):
        """State a density. With `keep`, its value is a site of that name, as a reference needs."""
        if self.style == "sites":
            return self.lines.append(f'numpyro.sample("{name}", {law}, obs={value})')
        if keep:
            self.lines.append(f'numpyro.deterministic("{name}", {value})')
        call = (
            scipy.replace("{x}", value)
            if scipy and self.style == "scipy"
            else f"{law}.log_prob({value})"
        )
        return self.add(f"{name}_density", f"jnp.sum({call})")

    def add(self, name, expression):
        if self.style == "target":
            self.lines.append(f"target += {expression}")
        elif self.style == "one_factor":
            self.pending.append(f"({expression})")
        else:
            self.lines.append(f'numpyro.factor("{name}", {expression})')

    def term(self, pieces, *, faulty=True):
        """Supply the sum of `pieces`, or else get it wrong."""
        fault, name = (
            self.fault if faulty else None,
            f"{self.pick(['jacobian', 'adjust', 'lp', 'prior'])}{len(self.lines)}",
        )
        if fault == "partial" and len(pieces) == 1:
            self.fault = fault = "missing"
        if fault == "partial":
            pieces = list(np.delete(pieces, self.faults.integers(len(pieces))))
        whole = " + ".join(f"({piece})" for piece in pieces)
        form = {
            "doubled": "2 * jnp.sum({})",
            "wrong_sign": "-jnp.sum({})",
            "no_log": "jnp.sum(jnp.exp({}))",
        }
        if fault is None and len(pieces) > 1 and self.faults.random() < 0.3:
            for i, piece in enumerate(pieces):
                self.add(f"{name}_{i}", f"jnp.sum({piece})")
        elif fault != "missing":
            self.add(name, form.get(fault, "jnp.sum({})").format(whole))

    def case(self, kind):
        lines = (
            ["target = 0.0", *self.lines, 'numpyro.factor("target", target)']
            if self.style == "target"
            else self.lines
        )
        lines += [f'numpyro.factor("lp", {" + ".join(self.pending)})'] if self.pending else []
        as_arguments = self.rng.random() < 0.5
        head = ", ".join(self.data) if as_arguments else ""
        source = "\n    ".join([f"def model({head}):", *lines]) + "\n"
        if self.natural and self.rng.random() < 0.25:
            source += "\n    ".join([f"def natural({head}):", *self.natural]) + "\n"
        return Case(kind, self.fault, source, self.data, as_arguments)


def log_slope_at(layers, u):
    """The chain's log-derivative in NumPy, by a central difference."""
    ends = np.array([u - 1e-6, u + 1e-6])
    space = {"jnp": np, "jax": jax}
    with jax.enable_x64():
        for layer, c in layers:
            ends = np.asarray(eval(layer.value.format(x="x", c=c), space | {"x": ends}))
    return np.log(np.abs(ends[1] - ends[0]) / 2e-6)


def draw_chain(w, support):
    """One to three maps whose Jacobian varies, since a constant one could hide no fault."""
    while True:
        layers, end = [], support
        for _ in range(w.rng.integers(1, 4)):
            layers.append(
                ((layer := w.pick([m for m in MAPS if m.source == end])), w.pick(layer.numbers))
            )
            end = layer.target
        plain = [(layer, c if layer.log_slopes else 1.0) for layer, c in layers]
        slopes = log_slope_at(plain, np.array([0.2, 0.5, 0.8]))
        # A scale after the first map would leave the next one with no room in float32.
        if (
            np.ptp(slopes) > 0.01
            and all(m.log_slopes for m, _ in layers[1:])
            and (support != "unit" or layers[0][0].log_slopes)
        ):
            return layers, end


def write_chain(w, name, start, support, *, faulty):
    """A prior on a chain of maps of the latent `start`. Returns the support and size of its value."""
    (layers, end), x, pieces = draw_chain(w, support), start, []
    for i, (layer, c) in enumerate(layers):
        w.lines.append(f"{(y := f'{name}_{i}')} = {layer.value.format(x=x, c=c)}")
        pieces += [w.pick(layer.log_slopes).format(x=x, y=y, c=c)] if layer.log_slopes else []
        x = y
    size = 1.0 if end == "unit" else w.scale()
    # The value's size comes from a factor, or from the latent itself, far from zero.
    last = layers[-1][0].value
    reaches = len(layers) == 1 and (
        "exp({x})" in last[:12] or "softplus" in last or "1 / {x}" in last
    )
    w.lines.append(f"{name} = {x}" if reaches or end == "unit" else f"{name} = {size} * {x}")
    law, scipy = (form and form.replace("{s}", repr(size)) for form in w.pick(PRIORS[end]))
    w.density(name, law, name, scipy, keep=True)
    w.term(pieces, faulty=faulty)
    return end, size, law


def likelihood(w, name, support, size, shape=()):
    n = (w.pick([1, 8, 60, 2000]), *shape)
    if support == "unit":
        w.data[f"{name}_data"], law = w.rng.binomial(10, 0.6, n), f"dist.Binomial(10, {name})"
    elif support == "positive":
        w.data[f"{name}_data"], law = w.rng.normal(0, size, n), f"dist.Normal(0, {name})"
    else:
        w.data[f"{name}_data"], law = w.rng.normal(size, size, n), f"dist.Normal({name}, {size})"
    w.density(f"{name}_y", law, f"{name}_data")
    w.natural.append(f'numpyro.sample("{name}_y", {law}, obs={name}_data)')


def priors(w):
    """One to three priors, each on a chain of maps of a latent or of one entry of a vector."""
    count, packed = w.pick([1, 1, 2, 3]), w.rng.random() < 0.2
    wrong = w.rng.integers(count)
    if packed:
        w.flat("params", shape=(count,))
    for i, name in enumerate(["sigma", "rate", "theta"][:count]):
        support, shape = (
            ("real", ())
            if packed
            else (w.pick(["real", "real", "positive", "unit"]), w.pick([(), (), (4,), (300,)]))
        )
        if not packed:
            w.flat(f"raw_{name}", support, shape)
        end, size, law = write_chain(
            w, name, f"params[{i}]" if packed else f"raw_{name}", support, faulty=i == wrong
        )
        w.natural.append(f'{name} = numpyro.sample("{name}", {law}.expand({shape}))')
        if w.rng.random() < 0.8:
            likelihood(w, name, end, size, shape)


def hierarchy(w):
    """Group effects with a standard normal density on their scores."""
    size, count = w.scale(), w.pick([3, 8, 200])
    w.data["y"] = w.rng.normal(0, 2 * size, count)
    w.both(f'mu = numpyro.sample("mu", dist.Normal(0, {5 * size:.3g}))')
    w.both(f'tau = numpyro.sample("tau", dist.HalfNormal({3 * size:.3g}))')
    positive = w.rng.random() < 0.5
    w.flat("theta", "positive" if positive else "real", (count,))
    effect = f"{size} * jnp.log(theta)" if positive else "theta"
    w.density("z", "dist.Normal(0, 1)", f"({effect} - mu) / tau", "stats.norm.logpdf({x})")
    w.term([f"-jnp.log(tau) * jnp.ones({count})", *["-jnp.log(theta)"] * positive])
    w.density("y", f"dist.Normal({effect}, {size})", "y")
    w.natural = []


def vectors(w):
    """A map that mixes its elements."""
    kind, k, size = (
        w.pick(["simplex", "ordered", "share", "polar", "cholesky"]),
        w.pick([3, 5, 12]),
        w.scale(),
    )
    if kind == "simplex":
        w.flat("u", shape=(k - 1,))
        w.lines.append("p = jax.nn.softmax(jnp.append(u, 0.0))")
        w.density("p", law := f"dist.Dirichlet(jnp.linspace(1, 3, {k}))", "p", keep=True)
        w.term(["jnp.sum(jnp.log(p[:-1]))", "jnp.log(p[-1])"])
        w.natural.append(f'numpyro.sample("p", {law})')
    elif kind == "ordered":
        w.flat("first")
        w.flat("u", shape=(k - 1,))
        w.lines.append(f"cuts = {size} * jnp.cumsum(jnp.concatenate([first[None], jnp.exp(u)]))")
        w.density("cuts", f"dist.Normal(0, {5 * size:.3g})", "cuts")
        w.term(["u"])
    elif kind == "share":
        w.flat("u")
        w.flat("v")
        w.lines += [
            f"total, share = {size} * jnp.exp(u), jax.nn.sigmoid(v)",
            "a, b = total * share, total * (1 - share)",
        ]
        for name in "ab":
            w.density(name, law := f"dist.Gamma(2, {1 / size:.3g})", name, keep=True)
            w.natural.append(f'numpyro.sample("{name}", {law})')
        w.term(["2 * u", "jnp.log(share)", "jnp.log1p(-share)"])
    elif kind == "polar":
        w.flat("radius", "positive")
        w.lines.append(
            'angle = numpyro.sample("angle", dist.ImproperUniform(constraints.interval(-np.pi, np.pi), (), ()))'
        )
        w.density("east", f"dist.Normal({size}, {size})", "radius * jnp.cos(angle)")
        w.density("north", f"dist.Normal(0, {size})", "radius * jnp.sin(angle)")
        w.term(["jnp.log(radius)"])
    else:
        k = min(k, 4)
        w.flat("u", shape=(k,))
        w.flat("below", shape=(k * (k - 1) // 2,))
        w.lines += [
            f"root = jnp.diag(jnp.exp(u)).at[np.tril_indices({k}, -1)].set(below)",
            f"cov = {size} * root @ root.T",
        ]
        w.density("cov", law := f"dist.Wishart({k + 3}, {size} * jnp.eye({k}))", "cov", keep=True)
        w.term([f"({k} - jnp.arange({k})) * u", "u"])
        w.natural.append(f'numpyro.sample("cov", {law})')


def data(w):
    """Observations that pass through a map with latent parameters."""
    kind = w.pick(
        [
            "box_cox",
            "shifted_log",
            "standardized",
            "sinh_arcsinh",
            "yeo_johnson",
            "spatial_lag",
            "rate",
        ]
    )
    n, size = w.pick([12, 80, 400] if kind == "spatial_lag" else [12, 80, 3000]), w.scale()
    y = size * np.exp(w.rng.normal(0, 0.6, n))
    w.data["y"] = (
        np.ceil(y).astype(int) + np.arange(n) % 3 if 3 < size < 1e5 and w.rng.random() < 0.4 else y
    )
    log = w.pick(["jnp.log", "np.log"])

    def latent(name, law):
        w.lines.append(f'{name} = numpyro.sample("{name}", dist.{law})')

    latent("mu", "Normal(0, 10)")
    law = "dist.Normal(mu, 1)"
    if w.rng.random() < 0.4:
        w.data["x"], law = w.rng.normal(size=n), "dist.Normal(mu + slope * x, 1)"
        latent("slope", "Normal(0, 1)")
    if kind == "box_cox":
        latent("power", w.pick(["Normal(0.3, 0.3)", "Uniform(-1, 2)"]))
        value, pieces = f"((y / {size}) ** power - 1) / power", [f"(power - 1) * {log}(y / {size})"]
    elif kind == "shifted_log":
        latent("shift", f"HalfNormal({size})")
        value, pieces = f"jnp.log((y + shift) / {size})", ["-jnp.log(y + shift)"]
    elif kind == "standardized":
        latent("sigma", f"HalfCauchy({size})")
        value, pieces, law = (
            f"(y - {size} * ({law[12:-4]})) / sigma",
            ["-jnp.log(sigma) * jnp.ones(len(y))"],
            "dist.StudentT(5)",
        )
    elif kind == "sinh_arcsinh":
        latent("tail", "LogNormal(0, 0.3)")
        w.lines.append(f"inner = tail * jnp.arcsinh(y / {size}) - 0.5")
        value, pieces = (
            "jnp.sinh(inner)",
            ["jnp.log(tail) * jnp.ones(len(y))", "jnp.log(jnp.cosh(inner))"],
        )
    elif kind == "yeo_johnson":
        w.data["y"] = w.rng.normal(0.5, 2, n)
        latent("power", "Uniform(0.1, 1.9)")
        value = "jnp.where(y >= 0, ((1 + abs(y)) ** power - 1) / power, (1 - (1 + abs(y)) ** (2 - power)) / (2 - power))"
        pieces = ["(power - 1) * np.sign(y) * np.log1p(abs(y))"]
    elif kind == "rate":
        latent("rate", f"Gamma(2, {size})")
        value, pieces, law = (
            "rate * y",
            ["jnp.log(rate) * jnp.ones(len(y))"],
            "dist.Gamma(2 + mu**2, 1)",
        )
    else:
        near = (w.rng.random((n, n)) < 3 / n) | np.roll(np.eye(n, dtype=bool), 1, 1)
        np.fill_diagonal(near, False)
        w.data["W"] = near / near.sum(1, keepdims=True)
        latent("rho", "Uniform(-0.95, 0.95)")
        value, pieces = (
            f"(y - rho * (W @ y)) / {size}",
            ["jnp.linalg.slogdet(jnp.eye(len(y)) - rho * W)[1]"],
        )
    if kind != "spatial_lag" and w.rng.random() < 0.3:
        w.data["seen"] = np.append([True, False], w.rng.random(n - 2) < 0.7)
        law, pieces = f"{law}.mask(seen)", [f"jnp.where(seen, {piece}, 0)" for piece in pieces]
        w.fault = "doubled" if w.fault == "no_log" else w.fault
    w.density("z", law, value)
    w.term(pieces)


def harmless(w):
    """No term is due: a plain model, a residual, an autoregression or a soft constraint."""
    kind = w.pick(
        ["plain", "residual", "curve", "autoregression", "constraint", "mixture", "measurement"]
    )
    n, size, w.fault = w.pick([10, 100, 3000]), w.scale(), None
    w.data |= {"x": w.rng.uniform(0, 3, n), "y": w.rng.normal(size, size, n)}
    w.lines.append(f'a = numpyro.sample("a", dist.Normal(0, {5 * size:.3g}))')
    w.lines.append('b = numpyro.sample("b", dist.Normal(0, 1))')
    w.lines.append(f'sigma = numpyro.sample("sigma", dist.HalfNormal({size}))')
    if kind == "plain":
        w.density(
            "y",
            "dist.Normal(a * jnp.exp(b * x), sigma)",
            "y",
            "stats.norm.logpdf({x}, a * jnp.exp(b * x), sigma)",
        )
    elif kind in ("residual", "curve"):
        w.density(
            "error",
            "dist.Normal(0, sigma)",
            f"y - a - {size} * b * x" if kind == "residual" else "y - a * jnp.exp(-b * x)",
        )
    elif kind == "autoregression":
        w.density(
            "y",
            *w.pick(
                [
                    ("dist.Normal(a + b * y[:-1], sigma)", "y[1:]"),
                    ("dist.Normal(0, sigma)", "y[1:] - a - b * y[:-1]"),
                ]
            ),
        )
    elif kind == "constraint":
        w.lines.append(f'effects = numpyro.sample("effects", dist.Normal(0, sigma).expand([{n}]))')
        w.density("zero_sum", f"dist.Normal(0, {size / 1000:.3g})", "effects.sum()")
        w.density("y", f"dist.Normal(a + effects, {size})", "y")
    elif kind == "mixture":
        w.lines.append("parts = dist.Normal(jnp.stack([a, -a]), sigma).log_prob(y[:, None])")
        w.add("y", "jax.nn.logsumexp(jax.nn.log_sigmoid(jnp.stack([b, -b])) + parts, 1).sum()")
    else:
        w.lines.append(f'true = numpyro.sample("true", dist.Normal(b, 1).expand([{n}]))')
        w.density("x", "dist.Normal(0, 0.1)", "x - jnp.exp(true)")
        w.density("y", "dist.Normal(a * true, sigma)", "y")


def generate(seed, *, sound=False):
    """The case of this number. With `sound`, the same case without its fault."""
    rng = np.random.default_rng(seed)
    fault = FAULTS[rng.integers(len(FAULTS))] if rng.random() < 0.55 else None
    writer = Writer(rng, None if sound else fault)
    kind = writer.pick([priors] * 9 + [data] * 5 + [vectors] * 3 + [hierarchy] + [harmless] * 2)
    with np.errstate(all="ignore"):
        kind(writer)
    return writer.case(kind.__name__)
