"""What cannot be traced is refused in one line that names the cause, and leaves no mark."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from fastdual.graph.errors import UnsupportedError
from fastdual.importers.torch.tracing import trace
from tests.fastdual.importers.module_cases import Function


def inside(function, **members):
    return Function(lambda m, x: m.block(x), block=Function(function, **members))


def counting(m, x):
    m.count += 1
    return x


def observing(m, x):
    m.largest.copy_(torch.maximum(m.largest, x.max()))
    return x


def clipping(m, x):
    m.fc.weight.data.clamp_(min=0)
    return m.fc(x)


REFUSED = {
    r"'lgamma' in submodule 'block' \(Function\).*fastdual.register": lambda: inside(
        lambda m, x: x.lgamma()
    ),
    "'special_erfinv' in submodule 'block'": lambda: inside(lambda m, x: torch.special.erfinv(x)),
    "'pow' in submodule 'block'.*above 0": lambda: inside(lambda m, x: (-2) ** x),
    "indices of 'max' in submodule 'block'": lambda: inside(lambda m, x: x.max(1)[1] * 1.0),
    "'angle'.*complex values.*take .real": lambda: inside(lambda m, x: torch.fft.fft(x).angle()),
    "'fft_ifft'.*second transform": lambda: inside(
        lambda m, x: torch.fft.ifft(torch.fft.fft(x)).real
    ),
    "returns complex values": lambda: inside(lambda m, x: torch.fft.fft(x)),
    "'attention'.*dropout": lambda: inside(
        lambda m, x: F.scaled_dot_product_attention(*[x[:, None]] * 3, dropout_p=0.5)
    ),
    "cast to torch.float16": lambda: inside(lambda m, x: x.half().float()),
    "cast to torch.int64": lambda: inside(lambda m, x: x.long().float()),
    "'randn' in submodule 'block'.*random": lambda: inside(lambda m, x: x + 0 * torch.randn(4)),
    r"dropout' in submodule 'block'.*model.eval\(\)": lambda: inside(lambda m, x: F.dropout(x)),
    r"'0' \(Dropout\) is in training mode; call model.eval": lambda: nn.Sequential(nn.Dropout()),
    r"'0' \(BatchNorm1d\) is in training mode": lambda: nn.Sequential(nn.BatchNorm1d(4)),
    "no running statistics": lambda: nn.BatchNorm1d(4, track_running_stats=False).eval(),
    "'block'.*control flow": lambda: inside(lambda m, x: x if x.sum() > 0 else -x),
    "returns a NoneType": lambda: inside(lambda m, x: None),
    "'block'.*changes its tensor 'count'": lambda: inside(
        counting, buffers={"count": torch.zeros(())}
    ),
    "'block.fc'.*changes its tensor 'weight'": lambda: inside(clipping, fc=nn.Linear(4, 4)),
    "changes its tensor 'largest'": lambda: inside(
        observing, buffers={"largest": torch.tensor(9.0)}
    ),
    "mixes the examples": lambda: inside(lambda m, x: x - x.mean(0)),
    "mixes the examples of a batch": lambda: inside(lambda m, x: x.flip(0).T),
    "transpose around a layer with batch_first=False": lambda: inside(
        lambda m, x: m.attend(x, x, x, need_weights=False)[0], attend=nn.MultiheadAttention(4, 1)
    ),
    "torch.bfloat16": lambda: nn.Linear(4, 2).bfloat16(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused_by_name(message, capfd):
    torch.manual_seed(0)
    module, x = REFUSED[message](), torch.randn(2, 4)
    state, random = {k: t.clone() for k, t in module.state_dict().items()}, torch.get_rng_state()
    with pytest.raises(UnsupportedError, match=message) as refusal:
        trace(module, x)
    assert "\n" not in str(refusal.value)
    assert "; " in str(refusal.value), "no remedy"
    assert_close(
        (dict(module.state_dict()), torch.get_rng_state()), (state, random), rtol=0, atol=0
    )
    assert capfd.readouterr() == ("", "")


def test_an_image_without_a_batch_axis_is_not_broadcast_into_three():
    module = Function(lambda m, x: (x - m.mean).flatten(1), buffers={"mean": torch.ones(1, 3, 1)})
    with pytest.raises(ValueError, match=r"shape \(3, 4\) as one example; add the batch axis"):
        trace(module, torch.zeros(3, 4))


def test_a_lazy_module_stays_uninitialised():
    module = nn.LazyLinear(2)
    with pytest.raises(UnsupportedError, match="run the model once"):
        trace(module, torch.zeros(1, 4))
    assert module.has_uninitialized_params()


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (torch.zeros(2, 5), r"submodule '0' \(Linear\) fails on one example of shape \(1, 5\)"),
        (torch.zeros(4), r"pass \(batch, \*shape\)"),
        (torch.zeros(0, 4), r"shape \(0, 4\)"),
        (torch.zeros(2, 4, dtype=torch.uint8), "floating point"),
        ((torch.zeros(2, 4), torch.zeros(2, 4)), r"\(1, 4\) and \(1, 4\)"),
        ([[0.0] * 4], "must be a"),
    ],
)
def test_wrong_example(example, message):
    with pytest.raises(ValueError, match=message) as error:
        trace(nn.Sequential(nn.Linear(4, 2)), example)
    assert not isinstance(error.value, UnsupportedError)
    assert "\n" not in str(error.value)
