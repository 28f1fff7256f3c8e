"""The geometry under `torch.vmap` and autocast, on other devices, and in float64."""

import contextlib
import functools
import inspect

import keras
import pytest
import torch
from torch.func import grad, grad_and_value, jacfwd, jacrev
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import riemkit
from riemkit import manifolds, numerics
from riemkit.backend import native
from riemkit.backend._torch import _autocast
from tests.manifolds.pytorch.calls import ARGUMENTS, arguments, method, methods, with_gradients
from tests.oracles import BY_NAME, DISTINCT_CODE
from tests.support import device

BALL, SPACE, SPHERE = manifolds.Poincare(), manifolds.Hyperboloid(), manifolds.Sphere()
SPD = BY_NAME["SPDAffineInvariant"]
# The Stiefel logarithm takes seconds, and these methods add nothing to it that is Stiefel's own.
FROM_LOG = {"pairmean", "dist2", "pairwise_dist", "frechet_mean"}


def affordable(geometry):
    if "Stiefelcanonical" in repr(geometry):
        return ["retr_transp", "inner"]
    return [n for n in methods(geometry) if not ("Stiefel" in repr(geometry) and n in FROM_LOG)]


@contextlib.contextmanager
def other_defaults():
    """A tensor that is made on the default device of Keras or PyTorch then spoils the result."""
    with keras.device("meta"), torch.device("meta"):
        yield


@contextlib.contextmanager
def allowing_tf32():
    products = torch.backends.cuda.matmul
    before, products.fp32_precision = products.fp32_precision, "tf32"
    try:
        yield
    finally:
        products.fp32_precision = before


def assert_vmap_agrees(function, args, expected):
    if len(expected) == 1:
        assert torch.vmap(function)(*args).all() == expected[0].all()
        return

    def total(*args):
        result = function(*args)
        return result.sin().sum(), result

    gradients, result = torch.vmap(grad(total, tuple(range(len(args))), has_aux=True))(*args)
    assert_close([result, *gradients], expected, atol=2e-4, rtol=2e-4)


def test_the_table_has_every_public_method():
    kinds = {type(geometry.manifold) for geometry in DISTINCT_CODE}
    own = {n for k in kinds for n in dir(k) if n[0] != "_" and not hasattr(manifolds.Manifold, n)}
    own = {n for n in own if any(inspect.isfunction(getattr(k, n, None)) for k in kinds)}
    assert own - ARGUMENTS.keys() == {"join", "from_spatial", "to_spatial", "hyperplane_logits"}


@pytest.mark.parametrize("geometry", DISTINCT_CODE, ids=repr)
def test_every_method_and_its_gradient(geometry):
    for name in affordable(geometry):
        function, args = method(geometry.manifold, name), arguments(geometry, name)
        expected = with_gradients(function, args)
        assert_vmap_agrees(function, args, expected)
        with other_defaults(), torch.autocast(device(), torch.bfloat16):
            narrowed = with_gradients(function, args)
        assert_close(narrowed, expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(
    "function",
    [
        numerics.sym_logm,
        numerics.sym_expm,
        numerics.sym_sqrtm,
        functools.partial(numerics.sym_funcm, f=torch.sin, df=torch.cos),
    ],
)
def test_matrix_functions(function):
    args = arguments(SPD, "tangent_basis", torch.float64)
    expected = with_gradients(function, args)
    assert expected[0].dtype == torch.float64
    assert_vmap_agrees(function, args, expected)
    with other_defaults(), torch.autocast(device(), torch.bfloat16):
        narrowed = with_gradients(function, [args[0].float()])
        assert function(args[0].bfloat16()).dtype == torch.float32
    assert_close(narrowed, [x.float() for x in expected], atol=1e-5, rtol=1e-4)
    assert function(args[0].to("meta")).is_meta


@pytest.mark.parametrize(
    ("geometry", "name"),
    [("Stiefeleuclidean-polar", "retr"), ("SpecialOrthogonal", "log"), ("Hyperboloid-5.0", "dist")],
)
def test_vmap_nests_with_itself_and_with_derivatives(geometry, name):
    function = method(BY_NAME[geometry].manifold, name)
    x, y = arguments(BY_NAME[geometry], name, torch.float64)
    table = torch.vmap(torch.vmap(function, (None, 0)), (0, None))(x, y)
    assert_close(table, function(x[:, None], y))
    each = torch.stack([jacrev(function, 1)(x[0], one) for one in y])
    assert_close(torch.vmap(jacfwd(function, 1), (None, 0))(x[0], y), each)
    outside = jacrev(lambda y: torch.vmap(function, (None, 0))(x[0], y).sum(0))(y)
    assert_close(outside.movedim(table.ndim - 2, 0), each)


def test_vmap_gives_each_member_its_own_branch_and_rounds():
    frames = torch.stack([torch.eye(4, 2), 3 * torch.eye(4, 2), torch.ones(4, 2)])
    project = manifolds.Stiefel().projx
    assert_close(torch.vmap(project)(frames), torch.stack([project(x) for x in frames]))


def test_vmap_and_grad_over_the_curvature():
    def dist(k):
        return manifolds.Poincare(k).dist([0.0], [0.5])

    def truth(k):
        return 2 * torch.atanh((-k).sqrt() / 2) / (-k).sqrt()

    curvatures = torch.tensor([-0.5, -2.0])
    assert_close(*(torch.vmap(grad_and_value(f))(curvatures) for f in (dist, truth)))
    assert_close(*(grad(f)(curvatures[0]) for f in (dist, truth)))


def test_random_numbers_follow_pytorch():
    def draw():
        torch.manual_seed(3)
        return SPHERE.random((3,), torch.float64).expand(2, 3)

    x = draw()
    assert x.dtype == torch.float64
    assert torch.equal(x, draw())
    for seed in (None, 1):
        with other_defaults():
            u = torch.vmap(SPHERE.random_tangent, randomness="different")(x, seed=seed)
        assert SPHERE.check_vector_on_tangent(x, u)
        assert not torch.equal(u[0], u[1])


@pytest.mark.parametrize(
    ("geometry", "name"),
    [
        ("Poincare-5.0", "frechet_mean"),
        ("Stiefeleuclidean-polar", "exp"),
        ("SPDAffineInvariant", "retr"),
        ("DoublyStochastic", "to_coordinates"),
    ],
)
def test_meta_tensors_pass_through_loops(geometry, name):
    function, args = method(BY_NAME[geometry].manifold, name), arguments(BY_NAME[geometry], name)
    result = function(*(x.to("meta") for x in args))
    assert result.is_meta
    assert result.shape == function(*args).shape


def test_lists_numbers_and_the_curvature_join_the_points():
    x = torch.zeros(3, 2, device="meta")
    ball = manifolds.Poincare(torch.tensor([-1.0, -2.0, -3.0]))
    assert ball.geodesic([0.1, 0.0], x, torch.ones(3)).is_meta
    assert BALL.mobius_scalar_mul(2, x).is_meta
    assert riemkit.frechet_mean(manifolds.Euclidean(1), x, weights=[1, 2, 3]).is_meta


def test_a_large_table_of_distances_stays_on_its_device():
    x = BALL.random((200, 2), seed=0)
    with other_defaults():
        table = BALL.pairwise_dist(x, x)
    assert_close(table, BALL.dist(x[:, None], x), atol=0, rtol=1e-4)


@pytest.mark.parametrize("space", [BALL, SPACE], ids=repr)
def test_autocast_gives_float32_for_the_output_of_a_linear_layer(space):
    linear, centre = torch.nn.Linear(3, 3), space.random((3,), seed=0).requires_grad_()
    with torch.autocast(device(), torch.bfloat16):
        features = linear(4 * torch.randn(5, 3))
        lengths = space.dist(space.exp0(features), centre)
    assert features.dtype == torch.bfloat16
    assert torch.equal(lengths, space.dist(space.exp0(features.float()), centre))
    assert space.exp0(features).dtype == torch.bfloat16
    lengths.sum().backward()
    assert linear.weight.grad.isfinite().all()


def test_a_point_is_forgiven_the_rounding_of_its_own_dtype():
    rounded = torch.tensor([0.6, 0.799]).bfloat16()
    assert rounded.float().norm() > 1
    assert BALL.dist(rounded, torch.zeros(2)).isfinite()


@pytest.mark.parametrize("name", ["Stiefeleuclidean-polar", "SPDAffineInvariant"])
def test_allowing_tf32_changes_no_result(name, monkeypatch):
    """A GPU uses it for matrices of some size. A CPU can only try the way round it."""
    if device() == "cpu":
        monkeypatch.setattr(
            _autocast, "_is_tf32", lambda x: x.dtype == torch.float32 and _autocast._allows_tf32()
        )
    manifold = BY_NAME[name].manifold
    x = manifold.random((2, 64, 64 if manifold is SPD.manifold else 32), seed=0)
    args = x, torch.randn(x.shape) / 100

    def step(x, u):
        return manifold.retr(x, manifold.egrad2rgrad(x, u))

    expected = with_gradients(step, args)
    with allowing_tf32():
        assert_close(with_gradients(step, args), expected, atol=2e-5, rtol=2e-5)


def test_second_derivatives_within_autocast():
    def loss(y):
        return SPD.manifold.inner(y, u, u).sum()

    x, u = arguments(SPD, "norm")
    expected = torch.autograd.functional.hessian(loss, x)
    with torch.autocast(device(), torch.bfloat16):
        backward, forward = torch.autograd.functional.vhp(loss, x, u)[1], jacfwd(jacfwd(loss))(x)
    assert_close(backward, expected.flatten(3) @ u.ravel())
    assert_close(forward, expected, atol=1e-4, rtol=1e-4)


def test_a_call_reads_one_value_and_on_an_accelerator_none(monkeypatch):
    reads = []

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args, kwargs=None):
            reads.extend([function] * ("_local_scalar_dense" in str(function)))
            return function(*args, **(kwargs or {}))

    x, off = torch.eye(2), torch.tensor([[1.0, 0.0], [2.0, 0.0]])
    with Reads():
        SPHERE.transp(x, x, x)
        monkeypatch.setattr(native, "is_cheap_to_read", lambda _: False)
        moved = SPHERE.transp(x, off, x)
    assert len(reads) == 1
    assert moved.isnan().tolist() == [[False, False], [True, True]]
