"""Ordinary parameters on manifolds, and what PyTorch's own optimizers do to them."""

import copy
import io
import pickle
import warnings

import keras
import numpy as np
import pytest
import torch
from torch import nn

from riemkit import OnManifold, assign_to_manifold, get_manifold
from riemkit.manifolds import Euclidean, Poincare, Sphere
from riemkit.variable._torch_optimizers import RiemannianMarker
from tests.support import assert_close, assert_same, device, run_python


def linear(**options):
    module = nn.Linear(3, 4, **options)
    assign_to_manifold(module.weight, Sphere())
    return module


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def loaded(module, **options):
    module.load_state_dict(saved(linear().state_dict()), **options)
    return module


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_parameter_is_projected_in_place(dtype):
    p = nn.Parameter(torch.tensor([[3.0, 4.0], [0.0, 1.0]], dtype=dtype))
    address = p.data_ptr()
    assign_to_manifold(p, Sphere())
    assert (type(p), p.dtype, p.data_ptr(), p.is_leaf) == (nn.Parameter, dtype, address, True)
    assert_close(p.double(), [[0.6, 0.8], [0, 1]], torch.finfo(dtype).eps)


def test_a_refused_parameter_stays_as_it_was():
    p = nn.Parameter(torch.tensor([[3.0, 4.0], [np.nan, 1.0]]))
    with pytest.raises(ValueError, match=r"parameter of shape \(2, 2\) holds NaN"):
        assign_to_manifold(p, Sphere())
    assert (get_manifold(p), p[0].tolist()) == (Euclidean(), [3, 4])
    with pytest.raises(TypeError, match=r"\.data"):
        assign_to_manifold(p.data, Sphere())


def test_a_keras_variable_and_its_parameter_share_their_manifold():
    layer = keras.layers.Dense(3, kernel_constraint=OnManifold(Sphere()))
    layer.build((None, 2))
    assert get_manifold(layer.kernel.value) == Sphere()
    assign_to_manifold(layer.bias.value, Poincare())
    assert get_manifold(layer.bias) == Poincare()


KEEPING = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "save": lambda module: saved(module, weights_only=False),
    "average": lambda module: torch.optim.swa_utils.AveragedModel(module).module,
    "double": nn.Module.double,
    "half": nn.Module.half,
    "to_empty": lambda module: module.to("meta").to_empty(device=device()),
    "load": loaded,
    "assign": lambda _: loaded(linear(device="meta"), assign=True),
}


@pytest.mark.parametrize("swaps", [False, True])
@pytest.mark.parametrize("change", KEEPING)
def test_a_parameter_keeps_its_manifold(change, swaps):
    torch.__future__.set_swap_module_params_on_conversion(swaps)
    try:
        module = KEEPING[change](linear())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert type(module.weight) is nn.Parameter
    assert (get_manifold(module.weight), get_manifold(module.bias)) == (Sphere(), Euclidean())


def test_a_new_parameter_does_not_inherit_a_manifold():
    module = linear()
    module.weight = nn.Parameter(torch.ones(4, 3))
    assert get_manifold(module.weight) == Euclidean()


def step(module, optimizer):
    optimizer.zero_grad()
    module.weight.sum().backward()
    optimizer.step()


def test_a_builtin_optimizer_projects_and_warns_once():
    module = linear()
    expected, optimizer = module.weight.numpy(force=True), torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(3):
        expected = (expected - 0.1) / np.linalg.norm(expected - 0.1, axis=-1, keepdims=True)
    with pytest.warns(UserWarning, match=r"riemkit\.torch\.RiemannianSGD") as caught:
        [step(module, optimizer) for _ in range(3)]
    assert len(caught) == 1
    assert_close(module.weight, expected, 1e-6)


def test_a_builtin_optimizer_refuses_16_bits():
    module = linear(dtype=torch.bfloat16)
    before = module.weight.float()
    with pytest.raises(ValueError, match="rounding it to bfloat16"):
        step(module, torch.optim.Adam(module.parameters(), 0.1))
    assert_same(module.weight.float(), before)


def test_a_marked_optimizer_and_its_wrappers_are_left_alone():
    class Marked(RiemannianMarker, torch.optim.SGD):
        pass

    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, inner.defaults)
            self.inner = inner

        def step(self):
            self.inner.step()

    module = linear()
    expected = module.weight.detach() - 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        step(module, Wrapper(Marked(module.parameters(), 1.0)))
    assert_same(module.weight, expected)


IN_A_NEW_PROCESS = """
import sys, torch
module = torch.load(sys.argv[1], weights_only=False)
module.weight.sum().backward()
torch.optim.AdamW(module.parameters(), 1.0).step()
assert torch.allclose(module.weight.norm(dim=-1), torch.ones(4))
"""


@pytest.mark.slow
def test_unpickling_is_enough_to_guard_a_parameter(tmp_path):
    torch.save(linear(), tmp_path / "module.pt")
    result = run_python("-c", IN_A_NEW_PROCESS, tmp_path / "module.pt")
    assert result.returncode == 0, result.stderr
    assert "Use riemkit.torch.RiemannianAdam" in result.stderr
