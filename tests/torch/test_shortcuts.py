"""A step on a CPU takes shortcuts. One on an accelerator hardly waits for the host."""

import collections

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from riemkit import manifolds
from riemkit.backend import native
from riemkit.numerics._norms import clip_length, length, normalize
from tests.oracles import DISTINCT_CODE
from tests.torch.loops import assert_near, make, noise, parameter, riemannian, run, snapshot


def like_an_accelerator(monkeypatch):
    for name, answer in [
        ("is_cheap_to_read", False),
        ("can_branch_on", False),
        ("has_quick_float64", False),
        ("chunk_size", None),
    ]:
        monkeypatch.setattr(type(native), name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(type(native), "batch_last", lambda _, matrices: matrices)


class Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = collections.Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls[function.overloadpacket.__name__] += 1
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("geometry", DISTINCT_CODE, ids=repr)
def test_shortcuts_change_no_step(geometry, monkeypatch):
    def trained():
        param = parameter(geometry.points(np.random.default_rng(0), 3), geometry.manifold)
        optimizer = make("Adam", [param], lr=0.01)
        run(optimizer, range(3))
        return snapshot(optimizer)

    quick = trained()
    like_an_accelerator(monkeypatch)
    assert_near(quick, trained(), 1e-11)


@pytest.mark.parametrize(
    ("name", "shape", "reads"),
    [
        ("Sphere", (5, 4), 0),
        ("Poincare", (5, 4), 0),
        ("Hyperboloid", (5, 4), 0),
        ("Stiefel", (5, 4), 1),  # Whether a series will do for the polar factor.
        ("Grassmannian", (5, 4), 1),
        ("SPDAffineInvariant", (2, 4, 4), 1),  # Whether a matrix must be repaired.
    ],
)
def test_what_a_step_reads_back_and_copies_from_the_host(name, shape, reads, monkeypatch):
    manifold = getattr(manifolds, name)()
    optimizer = riemannian("Adam")([parameter(manifold.random(shape, seed=0), manifold)])
    run(optimizer, range(1))
    like_an_accelerator(monkeypatch)
    with Counter() as counter:
        optimizer.step()
    assert counter.calls["lerp"] == 2
    assert counter.calls["_local_scalar_dense"] == reads
    assert counter.calls["lift_fresh"] == 0


@pytest.mark.parametrize(
    ("name", "point"),
    [
        ("Stiefel", (16, 4)),
        ("Stiefel", (5, 1)),
        ("Grassmannian", (7, 3)),
        ("SpecialOrthogonal", (3, 3)),
        ("SpecialEuclidean", (4, 4)),
        ("SPDAffineInvariant", (3, 3)),
        ("SPDLogEuclidean", (3, 3)),
        ("SPDBuresWasserstein", (2, 2)),
        ("DoublyStochastic", (3, 3)),
        ("Correlation", (4, 4)),
        ("Siegel", (3, 3, 2)),
    ],
)
@pytest.mark.parametrize("rate", [1e-3, 0.3])
def test_many_small_matrices_move_as_a_few_do(name, point, rate):
    manifold = getattr(manifolds, name)()
    start = manifold.random((1024, *point), seed=0, dtype="float64")
    many, few = parameter(start, manifold), parameter(start[:5], manifold)
    optimizers = [make("Adam", [param], lr=rate) for param in (many, few)]
    for t in range(2):
        many.grad = noise(*start.shape, seed=t)
        many.grad[2, 0, 0] = torch.nan
        few.grad = many.grad[:5]
        for optimizer in optimizers:
            optimizer.step()
    assert_near(many[:5], few, 1e-9)
    assert optimizers[0].skipped_points == 2
    assert many.is_contiguous()


@pytest.mark.parametrize("size", [0.0, 1e-30, 1e-13, 1.0, 1e16, 1e30])
@pytest.mark.parametrize("other", [None, 0.0, 1.0])
def test_a_length_does_not_depend_on_its_neighbours(size, other):
    sizes = [size] if other is None else [size, other]
    u = (torch.tensor(sizes)[:, None] * torch.tensor([0.6, 0.8])).requires_grad_()
    found = length(u)[0, 0]
    assert found.item() == pytest.approx(size, rel=3e-7, abs=0)
    direction = torch.tensor([0.6, 0.8]) * (size > 0)
    assert_near(torch.autograd.grad(found, u)[0][0], direction, 1e-6)
    assert_near(normalize(u, default=torch.zeros(2))[0], direction, 1e-6)
    for limit in (size / 100, 1e-15, 0.5, 1e20):
        clipped = clip_length(u, torch.tensor(limit))[0].double().norm().item()
        assert clipped == pytest.approx(min(size, limit), rel=1e-6, abs=0)


@pytest.mark.parametrize("shape", [(1024, 128), (64, 64), (2048, 16, 4), (20, 30, 10)])
def test_frames_stay_orthonormal_to_rounding(shape):
    param = parameter(manifolds.Stiefel().random(shape, seed=0), manifolds.Stiefel())
    run(riemannian("Adam")([param]), range(10))
    x = param.detach().double()
    assert (x.mT @ x - torch.eye(shape[-1])).abs().max() < 6e-7


def test_a_trace_records_the_guards():
    ball, near = manifolds.Poincare(), torch.tensor([[0.1, 0.2]])
    with pytest.warns((DeprecationWarning, torch.jit.TracerWarning)):
        traced = torch.jit.trace(ball.projx, (near,))
    assert traced(100 * near).norm() < 1
