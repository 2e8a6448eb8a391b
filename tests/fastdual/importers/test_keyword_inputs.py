"""Inputs by name, for modules and for ONNX files."""

import pytest
import torch
from onnx import TensorProto
from torch import nn

import crosscheck
import fastdual
from tests.onnx_models import make_model, op, save


class Encoder(nn.Module):
    """Called as Hugging Face's are: all is optional, and the first argument is not used."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.drop = nn.Linear(3, 2), nn.Dropout()

    def forward(self, input_ids=None, attention_mask=None, *, inputs_embeds=None, shift=None):
        assert input_ids is None
        tokens = self.drop(self.fc(inputs_embeds).relu()) * attention_mask[..., None]
        return {"loss": None, "logits": tokens.sum(1) - shift}


def by_name(mask):
    x = torch.linspace(-1, 1, 12).reshape(2, 2, 3)
    return {"shift": x[:, 0, :2], "attention_mask": mask, "inputs_embeds": x}


def test_a_module_takes_regions_and_fixed_tensors_by_name():
    model, inputs = Encoder().eval(), by_name(torch.tensor([[1, 1], [1, 0]]))
    region = inputs | {"inputs_embeds": fastdual.Ball(inputs["inputs_embeds"], 1e-4)}
    logits, labels = model(**inputs)["logits"], torch.tensor([0, 1])
    for bound in fastdual.bound, fastdual.interval_bound:
        found = bound(model, region)
        assert ((found.lower <= logits) & (logits <= found.upper)).all()
        assert (found.upper - found.lower).max() < 1e-2
    loss = fastdual.robust_loss(model, region, labels)
    assert 0 < loss - nn.functional.cross_entropy(logits, labels) < 1e-2
    assert crosscheck.check(model, region | {"attention_mask": torch.tensor([[1, 0]] * 2)}).ok
    with pytest.raises(ValueError, match=r"input 'attention_mask' has shape \(1, 2\)"):
        fastdual.bound(model, region | {"attention_mask": torch.tensor([[1, 0]])})

    torch.manual_seed(1)
    clean = fastdual.robust_loss(model.train(), region, labels, clean_weight=1)
    torch.manual_seed(1)
    assert clean == nn.functional.cross_entropy(model(**inputs)["logits"], labels)


def test_a_graph_takes_its_inputs_by_name_in_any_order(tmp_path):
    nodes = op("Sub", "a", "b", out="d"), op("Add", "c", "c", out="e"), op("Sub", "d", "e")
    graph = fastdual.load_onnx(save(tmp_path, make_model(dict.fromkeys("abc", ("n", 2)), *nodes)))
    one = torch.ones(1, 2)
    region = {"b": fastdual.Ball(10 * one, 1.0), "c": 100 * one, "a": one}
    found = fastdual.bound(graph, region)
    assert (found.lower.tolist(), found.upper.tolist()) == ([[-210] * 2], [[-208] * 2])
    assert crosscheck.check(graph, region).ok
    with pytest.raises(ValueError, match="inputs, which are 'a', 'b', 'c'"):
        fastdual.bound(graph, {"b": region["b"], "c": one, "x": one})


def test_an_example_sets_the_dynamic_axes_of_a_file_and_holds_its_mask(tmp_path):
    nodes = op("Cast", "mask", to=TensorProto.FLOAT, out="kept"), op("Mul", "x", "kept")
    model = make_model({"mask": ("n", "t"), "x": ("n", "t")}, *nodes)
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.INT64
    path, x, mask = save(tmp_path, model), torch.ones(2, 3), torch.tensor([[1, 0, 1]] * 2)
    graph = fastdual.load_onnx(path, example={"x": x, "mask": mask})
    assert graph.inputs == ("x",)
    assert graph(x).tolist() == graph.original(x).tolist() == mask.tolist()
    for example, cause in (
        ({"x": x}, "input 'mask' is not a float"),
        ({"mask": mask}, "axis 1 of input 'x' is dynamic"),
        ({"mask": mask.triu()}, "differs between its rows"),
        ({"mask": mask / 2}, "is not in int64"),
        ({"x": x[0]}, r"give a tensor of \(batch, any\)"),
        ({"z": x}, "some of 'mask', 'x'"),
    ):
        with pytest.raises(ValueError, match=cause):
            fastdual.load_onnx(path, example=example)
