import numpy as np
import numpyro.distributions as dist
import pytest
from arviz_base import from_dict
from matplotlib.backend_bases import MouseEvent
from scipy import stats

import reparam
from reparam import ReparamError, flows, plots
from tests.helpers import close

TWIST = reparam.Stack(reparam.Affine(0, [1.7, 0.4]), flows.RadialRotation(twist=0.8))


@pytest.mark.parametrize("transform", ["log", "precision_to_scale"])
def test_equal_areas(transform):
    before, _, after = plots.equal_areas(dist.Gamma(3, 2), transform, (0.2, 0.5)).axes
    assert before.get_title() == after.get_title() == "shaded area 0.300"
    ends = stats.gamma.ppf([0.2, 0.5], 3, scale=0.5)
    images = np.sort(np.log(ends) if transform == "log" else ends**-0.5)
    for axis, expected in ((before, ends), (after, images)):
        x, y = axis.collections[0].get_paths()[0].vertices.T
        close((x.min(), x.max()), expected, 2e-3)
        close(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2, 0.3, 2e-3)


def test_coordinates_draw_the_true_density_under_any_label(tmp_path):
    figure = plots.coordinates(dist.Gamma(3, 1), {r"$\nope$": "log", "own": None})
    x, density = figure.axes[0].lines[0].get_data()
    close(density, stats.loggamma.pdf(x, 3))
    figure.savefig(tmp_path / "figure.png")


def test_flat_priors():
    scale, density = (
        plots.flat_priors({"scale": None, "log": "log"}, (0.5, 5)).axes[0].lines[1].get_data()
    )
    close(density, 1 / (scale * np.log(10)))


def test_mode_and_median():
    marks = plots.mode_and_median(dist.Gamma(3, 2), "log").axes[0].collections
    close(
        [mark.get_segments()[0][0, 0] for mark in marks],
        [1.0, stats.gamma.median(3, scale=0.5), 1.5],
        0.01,
    )


def test_area_and_heat_map():
    assert plots.area(TWIST).axes[1].get_title() == "area ratio 0.680, |det J| = 0.680"
    stretch, twist, total = (axis.images[0] for axis in plots.log_det_map(TWIST).axes[:3])
    close(twist.get_array(), 0)
    close(total.get_array(), np.log(0.68))
    close(stretch.get_clim(), (np.log(0.68), -np.log(0.68)))


def test_determinant_cost_draws_each_method_under_its_own_name(monkeypatch):
    factorizations = []
    slogdet = np.linalg.slogdet
    monkeypatch.setattr(np.linalg, "slogdet", lambda m: factorizations.append(len(m)) or slogdet(m))

    def clock(run, **_):
        """Counts the rows that were factored, where a real clock would make the test flaky."""
        factorizations.clear()
        run()
        return [1 + sum(factorizations)]

    monkeypatch.setattr("timeit.repeat", clock)
    (axis,) = plots.determinant_cost((4, 8)).axes
    curves = {line.get_label(): line.get_xydata().tolist() for line in axis.lines}
    assert curves == {"dense": [[4, 5], [8, 9]], "triangular": [[4, 1], [8, 1]]}


def test_draws_marks_the_divergent_ones():
    x, y = np.random.default_rng(0).normal(size=(2, 2, 50))
    tree = from_dict({"posterior": {"a": x, "b": y}, "sample_stats": {"diverging": x > 1}})
    every, marked = plots.draws({"run": tree}, "a", "b").axes[0].collections
    close(every.get_offsets(), np.column_stack([x.ravel(), y.ravel()]))
    close(marked.get_offsets(), np.column_stack([x[x > 1], y[x > 1]]))


def test_draws_shows_every_element_of_a_scoped_site():
    rng = np.random.default_rng(0)
    x, scale, w = rng.normal(size=(2, 50, 3)), rng.normal(size=(2, 50)), np.zeros((2, 50, 4))
    posterior = {"a.b": x, "scale": scale, "w": w}
    trees = {"run": from_dict({"posterior": posterior, "sample_stats": {"diverging": scale > 1}})}
    (axis,) = plots.draws(trees, "a/b", "scale").axes
    every, marked = (points.get_offsets() for points in axis.collections)
    close(every, np.column_stack([x.reshape(100, 3).T.ravel(), np.tile(scale.ravel(), 3)]))
    assert len(marked) == 3 * (scale > 1).sum()
    assert axis.get_title() == f"run: {(scale > 1).sum()} divergent"
    assert axis.get_xlabel() == "a/b (3 elements)"

    (axis,) = plots.draws(trees, "a/b[2]", "a/b[0]").axes
    close(axis.collections[0].get_offsets(), x.reshape(100, 3)[:, [2, 0]])
    for name, words in [("a/b[3]", "shape"), ("scael", "Did you mean 'scale'"), ("w", "broadcast")]:
        with pytest.raises(ReparamError, match=words):
            plots.draws(trees, name, "a/b")
    with pytest.raises(ReparamError, match="by title"):
        plots.draws(trees["run"], "scale", "scale")


def test_unsuitable_transforms():
    with pytest.raises(ReparamError):
        plots.area(flows.HeavyTails(3))
    with pytest.raises(ReparamError):
        plots.equal_areas(dist.Normal(), "square")
    with pytest.raises(ReparamError, match="nothing to draw"):
        plots.coordinates(dist.Normal(), {})


def test_the_explorer_follows_real_events():
    explorer = plots.WarpExplorer(reparam.Exp())
    canvas = explorer.figure.canvas
    canvas.draw()

    def send(name, axis, point):
        event = MouseEvent(f"{name}_event", canvas, *axis.transData.transform(point), button=1)
        canvas.callbacks.process(event.name, event)

    send("button_press", explorer.before, (0, 0))
    send("motion_notify", explorer.before, (0.5, -1))
    send("button_release", explorer.before, (0.5, -1))
    send("motion_notify", explorer.before, (1.5, 1.5))
    close(explorer.patch.jacobian, np.diag(np.exp([0.5, -1])), 0.02)
    close(explorer.after.patches[0].get_xy()[:-1].mean(0), np.exp([0.5, -1]), 0.03)
    assert f"det J = {explorer.patch.determinant:.3f}" in explorer.readout.get_text()

    send("button_press", explorer.slider.ax, (0.5, 0.5))
    close(explorer.patch.determinant, (1 + np.exp(0.5)) * (1 + np.exp(-1)) / 4, 0.02)
    send("motion_notify", explorer.slider.ax, (0.0, 0.5))
    close(explorer.patch.jacobian, np.eye(2), 0.01)
