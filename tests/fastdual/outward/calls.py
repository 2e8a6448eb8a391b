"""Seeded ways to call `bound` and `interval_bound` on a network."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from unittest import mock

import torch

import fastdual
from fastdual import POLICIES, Ball, Box, Constrained, Optimizer
from fastdual.layers.nonlinear import Nonlinear
from fastdual.regions import Substitutions
from tests.fastdual.boxes.paths import always_forward
from tests.fastdual.outward.networks import hull, storable

METHODS = ("policy",) * 8 + ("number", "rule", "given", "given", "optimizer", "optimizer")
METHODS += ("interval_bound",) * 2 + ("slopes",) * 2


def leaning(lower, upper):
    return (lower + upper).sigmoid().nan_to_num(0.5)


def swinging(site):
    """Slopes of either sign around the chord's, which differ between the objectives."""
    turn = (site.centre if site.dual is None else site.dual).nan_to_num(0, 0, 0).sin()
    chord = site.chord.nan_to_num(0, 0, 0) / 4
    return chord * (1 + 2 * turn), chord + turn


@dataclass(frozen=True)
class Call:
    method: str
    c: torch.Tensor | None
    arguments: dict
    kernel: bool
    recorded: bool  # whether autograd follows the region
    reuses_boxes: bool = False
    forward: bool = False  # whether the rows come from columns wherever they can

    def run(self, network, outward, planes=False):
        regions = tuple(map(_recorded, network.regions)) if self.recorded else network.regions
        function = fastdual.interval_bound if self.method == "interval_bound" else fastdual.bound
        # The argument is left out when false, so that a release without it can be judged too.
        arguments = {**self.arguments, "outward": True} if outward else self.arguments
        with (
            nullcontext()
            if self.kernel
            else mock.patch("fastdual.boxes.kernel.native.library", None),
            always_forward() if self.forward else nullcontext(),
        ):
            if self.reuses_boxes:
                boxes = function(network.graph, regions, self.c, **arguments).intermediate
                arguments = {**arguments, "intermediate": boxes}
            function = fastdual.linear_bound if planes else function
            return function(network.graph, regions, self.c, **arguments)


def _recorded(region):
    if isinstance(region, Constrained):
        return replace(region, region=_recorded(region.region))
    if isinstance(region, Ball | Substitutions):
        return replace(region, x=region.x.clone().requires_grad_())
    if isinstance(region, Box):
        return Box(*(end.clone().requires_grad_() for end in region))
    return region


def random_call(draws, network):
    like, method = hull(network.regions[0])[0], draws.choice(METHODS)
    c, objectives = None, network.graph.output_size
    if draws.chance(0.6):
        objectives = draws.randint(1, 3)
        shape = (*draws.choice([(), (len(like),)]), objectives, network.graph.output_size)
        c = storable(draws, draws.numbers(shape))
    arguments = {"memory": draws.choice([1, 3000])} if draws.chance(0.1) else {}
    call = Call(method, c, arguments, kernel=draws.chance(0.6), recorded=draws.chance(0.1))
    if method == "interval_bound":
        return call

    arguments["all_boxes"], arguments["with_intervals"] = draws.chance(0.3), draws.chance(0.2)
    arguments["upper"] = draws.chance(0.9)
    call = replace(call, forward=like.numel() % 3 == objectives % 3)
    if draws.chance(0.25):
        arguments["intermediate"] = draws.choice([*POLICIES, "interval", "interval", leaning])
    layers = network.graph.bind(like)
    nonlinear = {name: layer for name, layer in layers.items() if isinstance(layer, Nonlinear)}
    match method:
        case "policy":
            arguments["alpha"] = draws.choice([*POLICIES, "crown", "wong-kolter"])
        case "number":
            arguments["alpha"] = draws.random()
        case "rule":
            arguments["alpha"] = leaning
        case "slopes":
            arguments["alpha"] = fastdual.Rule(swinging)
        case "given":
            leading = (len(like), *draws.choice([(), (objectives,)]))
            arguments.update(_given_parameters(draws, nonlinear, like, leading))
        case "optimizer":
            optimizer = Optimizer(steps=draws.randint(1, 4), start=draws.choice(POLICIES))
            arguments["alpha"] = optimizer
            if draws.chance(0.3):
                arguments.update(alpha=draws.choice(["crown", optimizer]), intermediate=optimizer)
            return call
    return replace(call, reuses_boxes=draws.chance(0.08))


def _given_parameters(draws, nonlinear, like, leading):
    """Any α, β and γ give a valid bound. Large ones leave large terms to cancel."""
    alpha, beta, gamma = {}, {}, {}
    for name, layer in nonlinear.items():
        node = layer.node
        alpha[name] = draws.uniforms((*leading, *layer.alpha_shape(like)), -0.3, 1.3).clamp(0, 1)
        if draws.chance(0.6):
            beta[node.inputs[0]] = storable(draws, draws.numbers((*leading, *node.input_shapes[0])))
        if node.op in ("softmax", "shares"):
            gamma[name] = storable(draws, draws.numbers((*leading, *node.shape[:-1], 1)))
    return {"alpha": alpha, "beta": beta, "gamma": gamma}
