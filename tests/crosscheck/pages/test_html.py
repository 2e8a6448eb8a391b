"""The two pages, and the geometry behind the picture of two outputs."""

import base64
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from torch import nn

import crosscheck
import exact
import fastdual
from crosscheck.pages.check_plot import output_picture
from crosscheck.pages.output_sets import lp_polygon, sampled_outputs
from tests.networks import interval, linear, mlp

# Markup in HTML, and a formula that matplotlib cannot parse.
ODD_NAME = r"_<b>$\nonsense$&"
NAME_IN_SVG = r"_&lt;b&gt;$\nonsense$&amp;"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.images = set(), "", []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if source := dict(attributes).get("src"):
            kind, data = source.split(",")
            assert kind == "data:image/svg+xml;base64"
            self.images.append(base64.b64decode(data).decode())

    def handle_data(self, data):
        self.text += data


def two_outputs():
    torch.manual_seed(0)
    return mlp(2, 6, 6, 2), fastdual.Ball(torch.rand(1, 2), 1.0)


def relaxed(weights, region):
    network = exact.Network.from_weights(weights, [np.zeros(len(w)) for w in weights])
    return exact.Relaxation(network, region, exact.interval_boxes(network, region))


def test_the_study_page_has_every_plot_and_keeps_names_as_text(tmp_path):
    policies = {ODD_NAME: 0.5}
    crosscheck.study(*two_outputs(), eps=[0.5, 1], policies=policies).to_html(
        tmp_path / "study.html", title="<i>title"
    )
    page = Page(tmp_path / "study.html")
    assert len(page.images) == 6
    assert not page.tags & {"b", "i", "script", "link", "a"}
    assert ODD_NAME in page.text
    assert "<i>title" in page.text
    assert sum(NAME_IN_SVG in svg.replace(r"\$", "$") for svg in page.images) == 4


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_study_without_any_lp_still_has_a_page(tmp_path, monkeypatch):
    def fail(self, c):
        raise exact.SolverError("timed out")

    monkeypatch.setattr(exact.ReducedLP, "minimise", fail)
    with pytest.warns(RuntimeWarning):
        result = crosscheck.study(*two_outputs(), eps=[0.5, 1], policies=["optimized"])
    result.to_html(tmp_path / "study.html")
    assert "The LP FAILED on 2 of 2" in Page(tmp_path / "study.html").text


def test_the_check_page(tmp_path):
    report = crosscheck.check(*two_outputs(), policies={ODD_NAME: 0.5})
    crosscheck.write_html(tmp_path / "check.html", report, *two_outputs())
    page = Page(tmp_path / "check.html")
    for text in "All five checks passed", f"{report.lp.min():.5g}", "complementarity", ODD_NAME:
        assert text in page.text
    assert "b" not in page.tags
    (picture,) = page.images
    assert "reachable (sampled)" in picture
    with pytest.raises(ValueError, match="the arguments that check was given"):
        crosscheck.write_html(tmp_path / "check.html", report, *two_outputs(), torch.ones(1, 2))


@pytest.mark.parametrize(("box", "pictures"), [((-1, 0.5), 1), ((2, 3), 0)])
def test_a_failed_check_has_a_page(tmp_path, box, pictures):
    model = nn.Sequential(linear([[1]]), nn.ReLU(), linear([[1], [-1]]))
    arguments = model, interval(-1, 1), None, {"0": box}
    crosscheck.write_html(tmp_path / "check.html", crosscheck.check(*arguments), *arguments)
    page = Page(tmp_path / "check.html")
    assert "The cross-check FAILED" in page.text
    assert "a real input leaves it" in page.text
    assert len(page.images) == pictures


def test_the_polygon_of_one_relu_is_its_triangle():
    layers = {
        "x": exact.Input(1),
        "r": exact.Relu("x"),
        "both": exact.Affine({"x": [[1.0], [0.0]], "r": [[0.0], [1.0]]}, [0.0, 0.0]),
    }
    box = exact.Box([-1.0], [2.0])
    polygon = lp_polygon(exact.Relaxation(exact.Network(layers, "both"), box, {"x": box}))
    assert polygon.complete
    assert sorted(polygon.vertices.round(9).tolist()) == [[-1, 0], [0, 0], [2, 2]]


def test_the_polygon_has_the_lps_value_in_every_direction_and_holds_the_samples():
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=shape) for shape in [(6, 3), (5, 6), (2, 5)]]
    relaxation = relaxed(weights, exact.Ball(np.full(3, 0.2), 1.0, p=1))
    polygon, lp = lp_polygon(relaxation), exact.ReducedLP(relaxation)
    samples = sampled_outputs(relaxation, polygon)
    for c in rng.normal(size=(30, 2)):
        least = lp.minimise(c).value
        assert (polygon.vertices @ c).min() == pytest.approx(least, abs=1e-6)
        assert (samples @ c).min() >= least - 1e-9


def test_a_round_set_is_marked_as_incomplete(monkeypatch):
    monkeypatch.setattr("crosscheck.pages.output_sets.MOST_LPS", 12)
    polygon = lp_polygon(relaxed([np.eye(2)], exact.Ball(np.zeros(2), 1.0, p=2)))
    assert not polygon.complete
    assert np.hypot(*polygon.vertices.T) == pytest.approx(np.ones(12), abs=1e-6)


def test_each_line_is_its_bound_even_if_the_region_is_a_point():
    relaxation = relaxed([np.eye(2)], exact.Box([1.0, 2.0], [1.0, 2.0]))
    c = np.array([1.0, -3.0])
    figure = output_picture(relaxation, np.array([c, 0 * c]), {"mine": np.array([-7.0, 0.0])})
    (line,) = figure.axes[0].lines
    assert line.get_xydata() @ c == pytest.approx([-7, -7])
