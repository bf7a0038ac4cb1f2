import numpy as np
import numpyro.distributions as dist
import pytest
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


def test_determinant_cost_has_both_curves():
    (axis,) = plots.determinant_cost((4, 8)).axes
    assert [line.get_label() for line in axis.lines] == ["dense", "triangular"]


def test_unsuitable_transforms():
    with pytest.raises(ReparamError):
        plots.area(flows.HeavyTails(3))
    with pytest.raises(ReparamError):
        plots.equal_areas(dist.Normal(), "square")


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
