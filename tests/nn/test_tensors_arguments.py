"""Every public name of `nn` against PyTorch's: what is accepted means the same, and the rest is refused."""

import inspect
import math
import re
from types import SimpleNamespace

import numpy as np
import pytest

from tests.tensor_cases import TIES, positive, spread
from treadle import nn

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

INPUTS = {
    "x": spread(2, 4),
    "y": spread(2, 4)[::-1].copy(),
    "p": positive(2, 4),
    "row": positive(4),
    "cube": spread(2, 3, 4),
    "ties": TIES,
    "flat": np.float32([[2, 2, 2], [1, 2, 4]]),
    "edge": np.float32([-2, -1, -0.5, -0.0, 0, 0.5, 1, 2]),
    "wild": np.float32([-np.inf, -1, 0, np.nan, np.inf]),
    "images": spread(1, 2, 5, 4),
    "filters": spread(4, 1, 2, 2),
    "k": np.int64([[3, -7, 0, 300], [1, 2, -2, 5]]),
    "labels": np.int64([1, 3]),
    "m": np.array([True, True, False, False]),
    "n": np.array([True, False, True, False]),
}


def run(script, library):
    """What the last expression gives, then the gradient of each input. Statements may come before it."""
    if library is torch:
        names = {"nn": torch.nn, "F": torch.nn.functional, "optim": torch.optim, "T": torch.tensor}
        names |= {"lib": torch, "types": torch}
    else:
        names = {"nn": nn, "F": nn.functional, "optim": nn.optim, "T": nn.Device("cpu").tensor, "lib": nn}
        names["types"] = SimpleNamespace(bool=bool, **{each: getattr(np, each) for each in TYPES})
    inputs = {name: names["T"](each, requires_grad=each.dtype == np.float32) for name, each in INPUTS.items()}
    names |= inputs | {"inf": math.inf, "filled": filled, "train": train}
    *statements, last = script.split("; ")
    exec("\n".join(statements), names)
    result = eval(last, names)
    for each in result if isinstance(result, tuple) else [result]:
        if getattr(each, "requires_grad", False) and not each.is_leaf:
            each.backward(names["T"](positive(*each.shape)), retain_graph=True)
    return plain(result), {name: plain(each.grad) for name, each in inputs.items()}


TYPES = ("float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64")


def plain(value):
    if hasattr(value, "indices") and not callable(value.indices):
        return [plain(value.values), plain(value.indices)]
    if isinstance(value, (torch.Tensor, nn.Tensor)):
        return np.array(value.detach().numpy() if isinstance(value, torch.Tensor) else value)
    return list(map(plain, value)) if isinstance(value, (tuple, list)) else value


def assert_same(ours, theirs):
    if isinstance(theirs, np.ndarray):
        assert (ours.shape, ours.dtype.kind) == (theirs.shape, theirs.dtype.kind.replace("u", "i"))
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    elif isinstance(theirs, (list, tuple, dict)):
        assert len(ours) == len(theirs)
        for key in theirs if isinstance(theirs, dict) else range(len(theirs)):
            assert_same(ours[key], theirs[key])
    else:
        assert ours == theirs


def filled(module):
    """With the same weights in both libraries."""
    tensor = torch.tensor if isinstance(module, torch.nn.Module) else np.asarray
    module.load_state_dict({name: tensor(spread(*each.shape)) for name, each in module.state_dict().items()})
    return module


def train(optimiser, steps=2):
    parameters = [each for group in optimiser.param_groups for each in group["params"]]
    for _ in range(steps):
        optimiser.zero_grad()
        sum((each * each).sum() for each in parameters).backward()
        optimiser.step()
    return parameters


UNARY = (
    "abs acos asin atan ceil clone contiguous cos cosh erf exp expm1 floor isfinite isinf isnan log log10 "
    "log1p log2 neg reciprocal relu round rsqrt sigmoid sign sin sinh sqrt square tan tanh trunc"
)
BINARY = "add atan2 copysign div eq ge gt hypot le lt maximum minimum mul ne remainder sub"
REDUCTIONS = "amax amin argmax argmin max mean min sum"

SAME = {
    "joining and splitting": [
        "lib.stack([x, y], -1)",
        "x.split(3, 1)",
        "lib.split(x, [1, 0, 3], dim=-1)",
        "x.chunk(3, 1)",
        "lib.chunk(x[:0], 2)",
        "lib.zeros(2, 3) + lib.ones((3,), dtype=types.int32) + 0 * lib.randn(3)",
        "x.detach().numpy()",
    ],
    "indices and running sums": [
        "lib.gather(x, 1, labels[None])",
        "lib.index_add(x, 1, labels, y[:, :2], alpha=0.5)",
        "k.cumsum(1), m.cumsum(0), lib.cumsum(x[0, 0], 0)",
        "cube.tril(-1), k.tril(9)",
        "(0 * x).norm(), (0 * x).norm(3, 1), lib.norm(x, -inf, 0, True)",
    ],
    "newer layers": [
        "F.pad(x, (-1, 2), value=3), F.pad(images, (1, 2, 3, 0), 'reflect')",
        "F.silu(edge), nn.SiLU()(edge)",
        "nn.BatchNorm2d(2, affine=False, track_running_stats=False).eval()(images)",
    ],
    "kinks of one operand": [f"edge.{name}()" for name in UNARY.split()],
    "infinities and NaN": [
        f"wild.{name}()" for name in ("abs", "relu", "sign", "sigmoid", "tanh", "sqrt", "exp")
    ]
    + ["wild.clamp(-1, 1)", "wild.max()", "wild.amin()", "wild[:, None].maximum(wild)", "wild.max(0)"],
    "kinks of two operands": [f"edge[:, None].{name}(other=edge)" for name in BINARY.split()],
    "powers": ["edge[:, None].pow(exponent=edge)", "0 ** edge", "k.pow(2)"]
    + [f"edge ** {power}" for power in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.5)],
    "clamps": [
        "edge.clamp(-1, 1)",
        "edge.clamp(0)",
        "edge.clamp(max=0.5)",
        "edge.clamp(1, -1)",
        "edge[:, None].clamp(min=edge)",
        "edge[:, None].clamp(None, edge)",
        "edge[:, None, None].expand(8, 8, 8).clamp(edge[:, None].expand(8, 8, 8), edge.expand(8, 8, 8))",
        "k.clamp(0.5, 2)",
    ],
    "reductions": [
        f"ties.{name}({given})"
        for name in REDUCTIONS.split()
        for given in ("", "1, True", "dim=0", "axis=-1, keepdims=True")
    ]
    + ["x.sum(())", "x.amax((0, 1))", "x.max(y)", "x.argmax(keepdim=True)", "x[:0].mean()", "x[0, 0].max(0)"],
    "deviations": [
        f"flat.{name}({given})"
        for name in ("var", "std")
        for given in (
            *("", "False", "True", "1", "1, False", "1, True", "1, False, True", "(0, 1), True, True"),
            *(
                "unbiased=False",
                "1, keepdim=True",
                "dim=1, correction=2",
                "correction=0.5",
                "correction=None",
            ),
        )
    ]
    + ["flat[0].std()", "flat[:1].std(0)", "flat[:1].std(0, False)", "F.layer_norm(flat, (3,))"],
    "options of arithmetic": [
        "x.add(y, alpha=2)",
        "x.sub(other=y, alpha=0.5)",
        "x.div(p, rounding_mode='floor')",
        "k.div(-2, rounding_mode='trunc')",
        "x.where(m, other=y)",
        "lib.where(condition=m, input=x, other=1)",
        "x.masked_fill(mask=m, value=-inf)",
        "x.masked_fill(m, y[0, 0])",
        "x.matmul(other=row)",
        "x.softmax(dim=0) + x.log_softmax(1)",
    ],
    "types": [
        "m + n, m * n, m.maximum(n), m.minimum(n), m.sign(), m + 1, m * 2, m + True, m.square(), m.sum()",
        "k.masked_fill(m, 2.5), m.masked_fill(n, 0), k.masked_fill(m, True)",
        "k / 2, k // 2, k % -3, k * 0.5, k.floor(), k.sqrt(), k.relu(), k.max(), m.max(), ~m, ~k",
        "x.int(), x.bool(), k.float(), k.to(x), x.to(k)",
        *(f"k.to(types.{name})" for name in TYPES[1:]),
    ],
    "shapes": [
        "cube.flatten(start_dim=1), cube.flatten(0, end_dim=1), "
        "cube.transpose(dim0=0, dim1=2), cube.mT, x.t(), x.T",
        "cube.permute(2, 0, 1), cube.view(-1, 2), cube.reshape((4, 6)), "
        "row.expand(2, -1), x.unsqueeze(dim=-1)",
        "x[None].squeeze(), x[None].squeeze(()), x[None].squeeze(dim=1), x[None, None].squeeze((0, 2))",
        "x.size(), x.size(dim=-1), x.dim(), x.ndim, x.numel(), x.shape, len(x), k.tolist(), k[0, 0].item()",
        "lib.cat([x, k], dim=-1)",
        "cube[T(1), :, labels]",
        "cube[:, T(1), labels]",
        "cube[1, :, labels]",
        "cube[labels - 2, :, labels]",
    ],
    "in place": [
        "a = x.detach().clone(); a.add_(1, alpha=2).sub_(other=3).mul_(2).div_(4, "
        "rounding_mode='floor').clamp_(max=0)",
        "a = x.detach().clone(); a.fill_(value=2).clone(), a.copy_(k).clone(), a.zero_()",
        "a = x * 1; F.relu(a, True); a",
        "a = x * 1; nn.ReLU(inplace=True)(a) + a",
        "a = T([-1.0, 1.0]); nn.ReLU(True)(a); a",
    ],
    "functions": [
        "F.relu(input=edge), F.sigmoid(input=x), F.tanh(input=x), F.gelu(input=x, approximate='tanh')",
        "F.gelu(edge)",
        "len(cube.max(0)), F.avg_pool2d(k[None], 2)",
        "g = lib.no_grad()(lambda: (yield x * 2))(); next(g).requires_grad, (x * 2).requires_grad, list(g)",
        "F.softmax(x), F.log_softmax(row), F.softmax(cube, None), F.log_softmax(images, dim=None)",
        "F.linear(input=x, weight=y, bias=p[:, 0])",
        "F.layer_norm(x, [4], row, p[0], 0.5)",
        "F.embedding(labels, x.T, -1)",
        "F.conv2d(images, filters, row, 2, 1, 2, 2)",
        "F.conv2d(images, filters, padding='same', groups=2)",
        "F.max_pool2d(images, 2, 1, 1, 2)",
        "F.max_pool2d(images, (2, 3), ceil_mode=True)",
        "F.avg_pool2d(images, 3, 2, 1, True, False)",
        "F.avg_pool2d(images, 2, divisor_override=3)",
        "F.dropout(x, 0.5, False), F.dropout(x, p=1.0), F.dropout(x, 0.0)",
        "F.cross_entropy(x, labels, row.detach(), ignore_index=3, reduction='sum', label_smoothing=0.25)",
        "F.cross_entropy(x, p.detach(), weight=row.detach())",
        "F.cross_entropy(x, T([-100, -100]))",
        "F.mse_loss(x, target=y, reduction='none')",
    ],
    "modules": [
        "filled(nn.Linear(4, 3, False))(x)",
        "filled(nn.Conv2d(2, 4, 2, 2, 1, 2, 2, False))(images)",
        "filled(nn.Embedding(4, 2, -1))(labels), nn.Embedding(4, 2, -1).padding_idx",
        "filled(nn.LayerNorm(4, 0.5, True, False))(x), nn.LayerNorm(4, elementwise_affine=False)(x)",
        "nn.Flatten()(cube), nn.Flatten(0, 1)(cube), nn.Dropout(1.0)(x), nn.Dropout().eval()(x)",
        "nn.GELU('tanh')(x), nn.Sigmoid()(x), nn.Tanh()(x), nn.Softmax(0)(x), nn.LogSoftmax()(input=x)",
        "nn.MaxPool2d(2, 1, 1, 2)(images), nn.AvgPool2d(3, 2, 1, True, False, 2)(images)",
        "nn.CrossEntropyLoss(row.detach(), ignore_index=1)(x, target=labels), "
        "nn.MSELoss(reduction='sum')(x, y)",
        "c = nn.Conv2d(1, 1, 3, 2, 1); c.kernel_size, c.stride, c.padding, "
        "c.dilation, nn.MaxPool2d(3).stride",
        "s = nn.Sequential(nn.Tanh(), nn.Linear(4, 1)); list(s[1:].state_dict()), len(s.append(nn.ReLU()))",
        "s = nn.ModuleList([nn.Tanh(), nn.Linear(4, 1)]); list(s[1:].state_dict()), len(nn.ModuleList(None))",
        "s = nn.Linear(1, 1); s.load_state_dict({'extra': x}, strict=False)",
        "s = nn.Sequential(nn.Dropout()); s[0].train = lambda mode: None; "
        "s.train(mode=False).training, s[0].training",
        "s = nn.Linear(1, 1).requires_grad_(False); "
        "s.weight.requires_grad, nn.Parameter(x, False).requires_grad",
    ],
    "options that change later": [
        "c = filled(nn.Conv2d(2, 2, 2)); c.stride, c.padding, c.dilation, c.bias = 2, 1, 2, None; c(images)",
        "c = nn.Conv2d(1, 1, 1); c.padding_mode = 'zeros'; c.padding_mode",
        "s = nn.MaxPool2d(2); s.kernel_size, s.ceil_mode = 3, True; s(images)",
        "s = nn.Softmax(1); s.dim = 0; s(x)",
        "s = nn.Dropout(1.0); s.p = 0.0; s(x)",
        "s = nn.LayerNorm(4); s.eps = 2.0; s(x)",
        "s = nn.ReLU(); s.inplace = True; a = x * 1; s(a); a",
        "s = nn.CrossEntropyLoss(); s.reduction, s.weight = 'none', row.detach(); s(x, labels)",
        "s = nn.Sequential(nn.Tanh()); s.last = nn.ReLU(); setattr(s, '0', nn.Sigmoid()); s(x), s.last(x)",
    ],
    "data": [
        "s = nn.Linear(4, 2, False); s.weight.data = y; s(x)",
        "old = x.data; x.data = y.detach(); a = x.detach() * 1; x.data = old; a, x",
        "a = x.detach().clone(); y.data = a; a.zero_(); y",
        "x.data -= 1; x.data.mul_(2); x, x.data.requires_grad",
        "x.sum().backward(); x.grad.data = y.detach().clone(); x.grad.data.add_(1); x.grad",
        "o = optim.SGD([x], 0.25); x.data = p.detach().clone(); train(o)",
    ],
    "grad": [
        "x.sum().backward(); g = x.grad; (2 * x).sum().backward(); g",
        "x.sum().backward(); g = x.grad; x.grad = None; (2 * x).sum().backward(); g",
        "x.grad = g = y.detach().clone(); g.mul_(2); x.sum().backward(); g",
        "x.sum().backward(); x.backward(x.grad); x.grad",
        "a = T([1.0]); a.grad = T([2.0]); optim.SGD([a], 0.5).step(); a, a.grad",
        "(a := x * y).backward(gradient=p.detach(), retain_graph=True); a.backward(p.detach()); a.is_leaf",
        "s = nn.Linear(4, 1); s(x.detach()).sum().backward(); s.zero_grad(); s.weight.grad",
    ],
    "requires_grad": [
        "x.sum().backward(); x.requires_grad = False; g = x.grad * 1; x.requires_grad_(); "
        "x.sum().backward(); g",
        "a = (x * y).sum(); x.requires_grad_(False); a",
        "a = (x * y).sum(); x.requires_grad = False; x.requires_grad = True; a",
        "lib.no_grad()(lambda: x * 2)().requires_grad, x.detach().requires_grad",
    ],
    "optimisers": [
        *(f"train(optim.{name}([x]))" for name in ("SGD", "Adam", "AdamW")),
        *(
            f"train(optim.{name}([x], 0.1, weight_decay=0.5, maximize=True))"
            for name in ("SGD", "Adam", "AdamW")
        ),
        "train(optim.SGD([x], 0.1, 0.5, 0.25, 0.125))",
        "train(optim.SGD([x], 0.1, 0.5, 0, 0.125, True))",
        "train(optim.Adam([x], 0.1, (0.5, 0.75), 0.25, 0.125))",
        "train(optim.SGD([{'params': x, 'maximize': True, 'name': 'x'}, {'params': [y], 'lr': 0.5}], 0.1))",
        "train(optim.Adam([{'params': x, 'decoupled_weight_decay': True, "
        "'foreach': False}], 0.1, weight_decay=1))",
        "o = optim.SGD([x], 0.1, dampening=0.5); train(o); o.param_groups[0]['momentum'] = 0.5; train(o)",
        "o = optim.Adam([x], 0.1); train(o); o.param_groups[0] = o.param_groups[0] | {'maximize': True}; "
        "train(o)",
        "o = optim.Adam([x], 0.1); train(o); o.defaults['lr'] = 0.5; o.add_param_group({'params': y}); "
        "train(o)",
        "o = optim.SGD([x], rate := T(0.1)); train(o); rate.mul_(2); train(o)",
        "o = optim.Adam([x, y], 0.1); x.sum().backward(); o.zero_grad(set_to_none=False); o.step(); x, y",
        "o = optim.SGD([x], 0.1); lib.no_grad()(o.step)(closure=lambda: x.sum().backward()); x",
    ],
}


@pytest.mark.parametrize("subject", SAME)
def test_what_is_accepted_means_the_same(subject):
    differences = []
    for script in SAME[subject]:
        theirs = run(script, torch)
        try:
            assert_same(run(script, nn), theirs)
        except AssertionError as error:
            differences.append(f"{script}: {error}")
    assert not differences, "\n".join(differences)


REFUSED = {
    "x.sum(dtype=types.float64)": "dtype",
    "x.var(1, dtype=types.float64)": "dtype",
    "x.sum(True)": "keepdim",
    "x.sum(0, axis=1)": "axis",
    "x.round(decimals=1)": "decimals",
    "x.softmax(1, dtype=types.float64)": "dtype",
    "x.to(types.float16)": "float16",
    "x.to('cpu')": "Device",
    "x.view(types.int32)": "int32",
    "k.masked_fill(m, -inf)": "inf",
    "x.sum().backward(create_graph=True)": "create_graph",
    "x.data = row": "`data` of shape",
    "x.data = k": "`data` of int32",
    "F.relu(x, inplace=True)": "inplace",
    "F.dropout(x, inplace=True)": "inplace",
    "nn.Conv2d(1, 1, 1).padding_mode = 'reflect'": "padding_mode",
    "nn.Embedding(1, 1).max_norm = 1.0": "max_norm",
    "nn.Embedding(1, 1).scale_grad_by_freq = True": "scale_grad_by_freq",
    "nn.Dropout().inplace = True": "inplace",
    "nn.MaxPool2d(2).return_indices = True": "return_indices",
    "nn.Dropout().train('eval')": "eval",
    "optim.Adam([{'params': x, 'amsgrad': True}])": "amsgrad",
    "optim.SGD([{'params': x, 'differentiable': True}])": "differentiable",
    "o = optim.AdamW([x]); o.param_groups[0]['amsgrad'] = True; o.step()": "amsgrad",
    "o = optim.SGD([x]); o.param_groups[0]['params'].append(y); o.step()": "params",
    "o = optim.SGD([x]); o.param_groups.pop(); o.step()": "param_groups",
}


@pytest.mark.parametrize("script", REFUSED)
def test_what_is_lacking_is_refused_by_name(script):
    with pytest.raises((TypeError, ValueError, RuntimeError, OverflowError), match=REFUSED[script]):
        run(f"{script}; None", nn)


def test_a_softmax_warns_where_its_default_axis_is_not_pytorchs():
    with pytest.warns(UserWarning, match="axis 0 in PyTorch"):
        ours = run("F.softmax(cube)", nn)
    assert_same(ours, run("F.softmax(cube, -1)", torch))


def test_a_tensor_whose_sign_pytorch_holds_apart_is_taken():
    assert nn.Device("cpu").tensor(torch.tensor([1 + 2j]).conj().imag).tolist() == [-2]


def test_the_tables_name_every_public_member():
    scripts = " ".join(script for each in SAME.values() for script in each)
    # These have no counterpart in PyTorch, or take other things, and have tests of their own.
    own = {"Device", "Tensor", "Module", "functional", "optim", "load", "save", "op", "manual_seed"}
    names = {*nn.__all__, *nn.functional.__all__, *nn.optim.__all__, *dir(nn.Tensor)}
    public = {name for name in names - own - {"data_async", "resident", "device", "dtype"} if name[0] != "_"}
    assert public - set(re.findall(r"\.(\w+)", scripts)) == set()


def pairs():
    """Our callables, each with PyTorch's of the same name."""
    for ours, theirs in ((nn, torch.nn), (nn.functional, torch.nn.functional), (nn.optim, torch.optim)):
        for name in set(ours.__all__).intersection(dir(theirs)) - {"Module", "functional"}:
            yield name, getattr(ours, name), getattr(theirs, name)
    for ours, theirs in (
        (nn.Sequential, torch.nn.Sequential),
        (nn.optim.SGD, torch.optim.SGD),
        (nn.Tensor, torch.Tensor),
    ):
        for name, member in inspect.getmembers(ours, inspect.isfunction):
            if name[0] != "_" and hasattr(theirs, name) and name not in ("to", "data"):
                yield f"{ours.__name__}.{name}", member, getattr(theirs, name)


def parameters_of(function):
    """None for one of PyTorch's built-in functions, for which the scripts above must do."""
    try:
        found = list(inspect.signature(getattr(function, "_function", function)).parameters.values())
    except ValueError:
        return None
    is_open = any(each.kind is each.VAR_POSITIONAL for each in found)
    return None if is_open else found[getattr(function, "_inputs", 0) :]


OTHER_DEFAULTS = {
    *((name, "dim") for name in ("softmax", "log_softmax", "Softmax", "LogSoftmax")),
    ("ModuleList", "modules"),
    ("Parameter", "data"),
    ("Tensor.backward", "retain_graph"),
}
"""Each is another spelling of the same, is required here, or comes with a warning."""


def test_positions_names_and_defaults_are_pytorchs():
    compared = 0
    for name, *functions in pairs():
        ours, theirs = map(parameters_of, functions)
        if ours is None or theirs is None:
            continue
        compared += 1
        by_name = {each.name: each for each in theirs}
        for at, each in enumerate(ours):
            assert each.kind is each.KEYWORD_ONLY or theirs[at].name == each.name, (name, each)
            assert each.default == by_name[each.name].default or (name, each.name) in OTHER_DEFAULTS, name
        assert not any(each.kind is each.VAR_KEYWORD for each in ours), name
    assert compared > 40
