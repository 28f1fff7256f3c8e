"""The geometry under `torch.compile`."""

import pytest
import torch
from torch.testing import assert_close

from riemkit import manifolds
from tests.manifolds.pytorch.calls import arguments, method, methods, with_gradients
from tests.oracles import BY_NAME
from tests.support import device

BALL, SPHERE = manifolds.Poincare(), manifolds.Sphere()
# Tracing is slow, and each of these runs within another method.
WITHIN_OTHERS = {"projx", "proju", "exp", "retr", "transp", "dist", "exp0", "from_coordinates"}


@pytest.fixture(autouse=True)
def _no_earlier_code():
    torch.compiler.reset()


@pytest.mark.parametrize("name", ["Sphere", "Poincare-5.0", "Hyperboloid-5.0"])
def test_every_method_compiles_whole(name):
    geometry = BY_NAME[name]
    names = [n for n in methods(geometry) if n not in {"frechet_mean", *WITHIN_OTHERS}]
    functions = [method(geometry.manifold, n) for n in names]

    def run(args):
        return [function(*own) for function, own in zip(functions, args, strict=True)]

    args = [arguments(geometry, n) for n in names]
    assert_close(torch.compile(run, backend="eager", fullgraph=True)(args), run(args))


@pytest.mark.parametrize("kind", [manifolds.Poincare, manifolds.Hyperboloid])
def test_a_learned_curvature_and_any_batch_size_compile_once(kind):
    def loss(curvature, u):
        space = kind(-curvature.exp())
        return space.log0(y=space.exp0(u) if kind is manifolds.Poincare else space.projx(u))

    compiled = torch.compile(loss, backend="eager", fullgraph=True, dynamic=True)
    for count, stance in [(5, "default"), (6, "fail_on_recompile"), (9, "fail_on_recompile")]:
        args = torch.randn(()), torch.randn(count, 3) / 2
        with torch.compiler.set_stance(stance):
            assert_close(with_gradients(compiled, args), with_gradients(loss, args))


def test_a_compiled_backward_pass_is_not_narrowed_by_autocast():
    def spatial(m, x):
        return manifolds.Stiefel().proju(x, m)

    args = torch.randn(2, 4, 3), torch.eye(4, 3)
    with torch.autocast(device(), torch.bfloat16):
        result = with_gradients(torch.compile(spatial, backend="aot_eager", fullgraph=True), args)
    assert_close(result, with_gradients(spatial, args))


def test_numbers_lists_and_seeds():
    def run(x):
        return SPHERE.random_tangent(x, seed=1), SPHERE.geodesic(x, [0.0, 1.0], 2)

    x = torch.eye(2)[:1]
    assert_close(torch.compile(run, backend="eager", fullgraph=True)(x), run(x))


def test_a_point_that_is_far_off_gives_nan():
    log0 = torch.compile(BALL.log0, backend="eager", fullgraph=True)
    assert log0(torch.tensor([[0.5], [2.0]])).isnan().tolist() == [[False], [True]]


def test_a_geometry_with_loops_is_right_across_its_graph_breaks():
    geometry = BY_NAME["Stiefeleuclidean-polar"]
    project, args = geometry.manifold.projx, arguments(geometry, "projx")
    compiled = torch.compile(project, backend="eager")
    assert_close(with_gradients(compiled, args), with_gradients(project, args))
