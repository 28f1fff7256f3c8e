"""Off manifolds, each optimizer is its namesake in `torch.optim`."""

import copy
import inspect

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR, OneCycleLR

from riemkit.manifolds import Euclidean
from tests.torch.loops import (
    FULL,
    NAMESAKES,
    assert_equal,
    assert_near,
    make,
    noise,
    parameter,
    params_of,
    riemannian,
    rows,
    run,
)

CASES = [
    *((name, {}) for name in NAMESAKES),
    *((name, FULL[name] | {"weight_decay": 0.2, "maximize": True}) for name in NAMESAKES),
    *((name, FULL[name] | {"foreach": True}) for name in NAMESAKES),
    *((name, FULL[name] | {"fused": True}) for name in ("SGD", "Adam", "Adagrad")),
    *((name, {"lr": torch.tensor([0.125], dtype=torch.float64)}) for name in NAMESAKES),
    ("SGD", {"momentum": 0.8, "nesterov": True}),
    ("Adam", {"weight_decay": 0.2, "decoupled_weight_decay": True}),
    ("Adam", {"betas": tuple(torch.tensor([0.5, 0.75], dtype=torch.float64))}),
]


def pair(name, options, manifold=None, dtype=torch.float64):
    """The optimizer and its namesake, on equal parameters in two groups."""

    def groups(manifold):
        a, b, c = (parameter(noise(*s, dtype=dtype), manifold) for s in [(4, 3), (2,), ()])
        return [{"params": [a, b]}, {"params": [c], "lr": 0.05}]

    ours = riemannian(name)(groups(manifold), **copy.deepcopy(options))
    return ours, getattr(torch.optim, name)(groups(None), **copy.deepcopy(options))


@pytest.mark.parametrize("name", NAMESAKES)
def test_the_arguments_are_the_namesakes(name):
    def arguments(cls):
        return [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()]

    more = [(n, inspect.Parameter.KEYWORD_ONLY, None) for n in ("stabilize", "max_step_norm")]
    assert arguments(riemannian(name)) == arguments(getattr(torch.optim, name)) + more


@pytest.mark.parametrize(("name", "options"), CASES)
@pytest.mark.parametrize("manifold", [None, Euclidean()], ids=["plain", "euclidean"])
def test_steps_under_a_schedule(name, options, manifold):
    ours, theirs = pair(name, options, manifold)
    for optimizer in (ours, theirs):
        run(optimizer, range(5), ExponentialLR(optimizer, 0.7))
    (assert_near if manifold else assert_equal)(params_of(ours), params_of(theirs))
    if not manifold:
        assert_equal(ours.state_dict()["state"], theirs.state_dict()["state"])


@pytest.mark.parametrize("name", NAMESAKES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
def test_other_dtypes(name, dtype):
    ours, theirs = pair(name, FULL[name], dtype=dtype)
    for optimizer in (ours, theirs):
        run(optimizer, range(3))
    assert_equal(params_of(ours), params_of(theirs))


@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSprop"])
@pytest.mark.parametrize("manifold", [None, Euclidean()], ids=["plain", "euclidean"])
def test_a_scheduler_that_cycles_the_momentum(name, manifold):
    ours, theirs = pair(name, {}, manifold)
    for optimizer in (ours, theirs):
        run(optimizer, range(7), OneCycleLR(optimizer, 0.1, total_steps=8))
    assert_near(params_of(ours), params_of(theirs))


@pytest.mark.parametrize("manifold", [None, Euclidean()], ids=["plain", "euclidean"])
def test_a_momentum_that_starts_at_zero_and_pauses(manifold):
    ours, theirs = pair("SGD", {"lr": 0.1, "dampening": 0.4}, manifold)
    for optimizer in (ours, theirs):
        for t, momentum in enumerate([0, 0, 0.5, 0.6, 0, 0.7]):
            optimizer.param_groups[0]["momentum"] = momentum
            run(optimizer, [t])
    assert_near(params_of(ours), params_of(theirs))


@pytest.mark.parametrize(("name", "option"), [("RMSprop", "momentum"), ("Adam", "amsgrad")])
def test_an_option_may_add_state_late_where_the_namesake_fails(name, option):
    plain, flat = parameter(noise(3)), parameter(noise(3), Euclidean())
    optimizer = riemannian(name)([plain, flat], lr=0.1)
    for t in range(4):
        optimizer.param_groups[0][option] = 0.5 * (t > 1)
        plain.grad = flat.grad = noise(3, seed=t)
        optimizer.step()
    assert_near(plain, flat)


@pytest.mark.parametrize("name", NAMESAKES)
def test_each_parameter_counts_its_own_steps(name):
    ours, theirs = pair(name, FULL[name], Euclidean())
    for optimizer, manifold in ((ours, Euclidean()), (theirs, None)):
        run(optimizer, range(2))
        optimizer.add_param_group({"params": parameter(noise(3), manifold)})
        for t in range(6):
            for i, param in enumerate(params_of(optimizer)):
                param.grad = noise(*param.shape, seed=t) if (t + i) % 3 else None
            optimizer.step()
    assert_near(params_of(ours), params_of(theirs))


@pytest.mark.parametrize("name", NAMESAKES)
@pytest.mark.parametrize("manifold", [None, Euclidean()], ids=["plain", "euclidean"])
def test_the_namesakes_checkpoint_loads(name, manifold):
    ours, theirs = pair(name, FULL[name], manifold)
    run(theirs, range(3))
    ours.param_groups[0]["stabilize"] = 5
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    for own, other in zip(params_of(ours), params_of(theirs), strict=True):
        own.detach().copy_(other)
    for optimizer in (ours, theirs):
        run(optimizer, range(3, 6))
    assert_near(params_of(ours), params_of(theirs))
    assert ours.param_groups[0]["stabilize"] == 5


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_sparse_gradients_where_the_namesake_takes_them(name):
    own, other = parameter(noise(5, 3)), parameter(noise(5, 3))
    namesake = getattr(torch.optim, name)([other], lr=0.1, **FULL[name])
    for optimizer, param in ((make(name, [own]), own), (namesake, other)):
        for t, ids in enumerate([[0, 3, 0], [1, 1, 4], [4, 2, 0]]):
            param.grad = rows(param, ids, noise(3, 3, seed=t))
            optimizer.step()
    assert_equal(own, other)


def test_a_step_of_plain_parameters_can_be_differentiated():
    def derivative(cls):
        start = noise(3).requires_grad_()
        x = start.clone()
        x.grad = start.sin()
        cls([x], lr=0.1, eps=0.5, differentiable=True).step()
        return torch.autograd.grad(x.square().sum(), start)

    assert_equal(derivative(riemannian("Adam")), derivative(torch.optim.Adam))
