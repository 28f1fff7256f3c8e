"""riemkit's layers inside a plain `nn.Module`."""

import contextlib
import copy
import io

import keras
import numpy as np
import pytest
import torch
from torch import nn

from riemkit import OnManifold, get_manifold, layers
from riemkit.manifolds import Poincare, Sphere
from riemkit.optimizers import RiemannianSGD
from tests.layers.table import ONE_OF_EACH
from tests.support import assert_close, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.* takes Euclidean steps")
each_layer = pytest.mark.parametrize("case", ONE_OF_EACH, ids=repr)
IDS, POINTS = torch.tensor([0, 3, 4]), torch.tensor([[0.0], [0.8]])


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def network():
    ball = Poincare()
    return nn.Sequential(layers.ManifoldEmbedding(5, 3, ball), layers.HyperbolicDense(2, ball))


def called(module, x=IDS):
    module(x)
    return module


@contextlib.contextmanager
def with_float64():
    keras.config.set_x64_mode("explicit_x64")
    yield
    keras.config.set_x64_mode("off")


def trained(case):
    """A module in evaluation mode, whose weights and statistics have moved; and an input."""
    rng = np.random.default_rng(0)
    x = torch.tensor(case.inputs(rng), dtype=torch.float32)
    with with_float64():
        layer = case.built(rng, "float32")
    return called(nn.Sequential(layer), x).eval(), x


def manifolds(module):
    return {name: get_manifold(p) for name, p in module.named_parameters()}


@each_layer
def test_a_state_dict_loads_into_another_instance(case):
    module, x = trained(case)
    state, expected = saved(module.state_dict()), module(x)
    unbuilt, built, emptied = (nn.Sequential(case.make()) for _ in range(3))
    called(built, x), called(emptied, x).to("meta")
    for other in (unbuilt, built, emptied):
        other.load_state_dict(state, assign=other is emptied)
        assert_same(other.eval()(x), expected)
        assert manifolds(other) == manifolds(module)
        assert set(map(id, other.parameters())) == {id(v.value) for v in other[0].variables}
        assert [p.requires_grad for p in other.parameters()] == [
            p.requires_grad for p in module.parameters()
        ]


@each_layer
def test_a_copy_is_whole(case):
    module, x = trained(case)
    for other in (copy.deepcopy(module), saved(module, weights_only=False)):
        assert_same(other(x), module(x))
        assert manifolds(other) == manifolds(module)
        assert not {p.data_ptr() for p in other.parameters()} & {
            p.data_ptr() for p in module.parameters()
        }


@each_layer
def test_double_computes_in_float64_and_half_in_float32(case):
    module, x = trained(case)
    tags, single = manifolds(module), module(x)
    assert_close(copy.deepcopy(module).half()(x).float(), single, 0.05)
    x = torch.tensor(case.inputs(np.random.default_rng(1)))
    with with_float64():
        wide = nn.Sequential(case.make(dtype="float64")).eval()
        wide.load_state_dict(module.state_dict())
        expected = wide(x)
    module = copy.deepcopy(module.double())
    assert_same(module(x), expected)
    assert manifolds(module) == tags


def test_keys_are_the_names_of_the_weights():
    dense = keras.layers.Dense(2, kernel_constraint=OnManifold(Sphere()))
    module = called(nn.Sequential(layers.ManifoldBatchNorm(Poincare()), dense), POINTS)
    keys = [key.replace("_torch_params.", "") for key in module.state_dict()]
    assert keys == ["0.beta", "0.moving_mean", "1.bias", "1.kernel"]


def test_keys_with_automatic_names_still_load():
    module = called(network())
    state = {
        f"{i}._torch_params.{variable.path}": variable.value.detach()
        for i, layer in enumerate(module)
        for variable in layer.variables
    }
    for other in (network(), called(network())):
        other.load_state_dict(state)
        assert_same(other(IDS), module(IDS))


def test_a_state_that_does_not_fit_an_unbuilt_layer_is_refused():
    module = nn.Sequential(layers.OrthogonalDense(2))
    module.load_state_dict(called(nn.Sequential(layers.OrthogonalDense(3)), POINTS).state_dict())
    for _ in range(2):
        with pytest.raises(RuntimeError, match="load_state_dict gave it"):
            module(POINTS)
    with pytest.raises(RuntimeError, match="Missing key"):
        nn.Sequential(layers.OrthogonalDense(2)).load_state_dict({})


def test_a_copied_optimizer_trains_the_copied_module():
    module = called(network())
    before = module(IDS)
    other, optimizer = copy.deepcopy((module, torch.optim.SGD(module.parameters(), 0.1)))
    other(IDS).sum().backward()
    optimizer.step()
    assert other(IDS).sum() < before.sum()
    assert_same(module(IDS), before)


@pytest.mark.parametrize("nests", [False, True])
def test_batch_norm_follows_the_mode_of_its_module(nests):
    layer = layers.ManifoldBatchNorm(Poincare(), momentum=1)
    assert_close(layer(POINTS), POINTS, 1e-6)  # On its own it is a Keras layer.
    module = nn.Sequential(keras.Sequential([layer]) if nests else layer)
    assert_close(module(POINTS), [[-0.5], [0.5]], 1e-6)
    assert_close(module[0](POINTS, training=False), POINTS, 1e-6)
    assert_close(module.eval()(POINTS), POINTS, 1e-6)
    assert_close(module.train()(POINTS), [[-0.5], [0.5]], 1e-6)


def test_an_optimizer_that_lacks_late_weights_is_refused():
    module = network()
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    module(IDS).sum().backward()
    with pytest.raises(RuntimeError, match=r"made before HyperbolicDense .* had built"):
        optimizer.step()
    optimizer.add_param_group({"params": module[1].parameters()})
    optimizer.step()
    assert not list(nn.Sequential(layers.LogEig(), layers.ExpMap0(Poincare())).parameters())


def test_functional_call_uses_the_given_parameters():
    module, other = called(network()), called(network())
    before, given = module(IDS), dict(other.named_parameters())
    assert_same(torch.func.functional_call(module, given, IDS), other(IDS))
    assert_same(module(IDS), before)
    gradients = torch.func.grad(lambda p: torch.func.functional_call(module, p, IDS).sum())(given)
    other(IDS).sum().backward()
    for name, parameter in given.items():
        assert_close(gradients[name], parameter.grad, 1e-6)


def test_a_layer_runs_on_the_device_of_its_weights():
    module = called(nn.Sequential(layers.OrthogonalDense(2)), POINTS).to("meta")
    assert module(POINTS.to("meta")).is_meta


def test_keras_projects_loaded_values_before_it_trains():
    table = layers.ManifoldEmbedding(2, 2, Sphere())
    table.build()
    table.load_state_dict({"_torch_params.embeddings": torch.tensor([[3.0, 4.0], [0.0, 2.0]])})
    RiemannianSGD(0.1).apply([torch.zeros(2, 2)], table.weights)
    assert_close(table.embeddings, [[0.6, 0.8], [0, 1]], 1e-6)


def test_a_keras_model_in_a_module_is_copied_and_loaded():
    class Unregistered(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.parts = [layers.OrthogonalDense(2), keras.layers.Dense(1)]

        def call(self, x):
            return self.parts[1](self.parts[0](x))

    module, other = called(nn.Sequential(Unregistered()), POINTS), nn.Sequential(Unregistered())
    other.load_state_dict(module.state_dict())
    for each in (other, copy.deepcopy(module)):
        assert_same(each(POINTS), module(POINTS))


class GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.space = layers.LearnedCurvature(Poincare())
        self.ball, self.lift = self.space.manifold, layers.ExpMap0(self.space)
        self.graph = layers.HyperbolicGraphConv(3, self.space, dropout=0.5)
        self.attend = layers.HyperbolicAttention(1, 2, self.space)

    def forward(self, x):
        points = self.graph(self.lift(x), torch.tensor([[0, 1], [1, 2]]))
        points = self.attend(points[None])[0]
        return self.ball.dist2(points[0], points)


def loaded_into_a_new_one(module):
    twin = GraphNetwork()
    twin.load_state_dict(module.state_dict())
    return twin


@pytest.mark.parametrize(
    "make",
    [
        lambda module: module,
        copy.deepcopy,
        lambda module: saved(module, weights_only=False),
        loaded_into_a_new_one,
        lambda module: module.double(),
    ],
)
@pytest.mark.parametrize("is_built", [True, False])
def test_a_learned_curvature_stays_one_parameter(make, is_built):
    x, module = torch.arange(8.0).reshape(4, 2) / 8, GraphNetwork().eval()
    module.space.set_weights([np.array(0.5)])
    expected = module(x).detach() if is_built else None
    module = called(make(module).eval(), x)
    if is_built:
        assert_close(module(x), expected, 1e-6)
    assert [float(p.detach()) for p in module.parameters() if not p.shape] == [0.5]
    optimizer = torch.optim.Adam(module.parameters(), 0.1)
    module(x).sum().backward()
    optimizer.step()
    users = module.lift, module.graph, module.attend
    manifolds = [module.ball, module.space.manifold, *(layer.manifold for layer in users)]
    (curvature,) = {float(manifold.curvature.detach()) for manifold in manifolds}
    assert_close(abs(np.log(-curvature) - 0.5), 0.1, 1e-3)


@pytest.mark.parametrize("make", [lambda module: module, copy.deepcopy])
def test_functional_call_uses_the_given_curvature_and_gives_the_old_one_back(make):
    x = torch.arange(8.0).reshape(4, 2) / 8
    module, other = (make(called(GraphNetwork().eval(), x)) for _ in range(2))
    other.space.set_weights([np.array(0.5)])
    before = list(module.parameters())
    given = {name: p for name, p in other.named_parameters() if p.requires_grad}
    gradients = torch.func.grad(lambda p: torch.func.functional_call(module, p, x).sum())(given)
    other(x).sum().backward()
    for name, parameter in given.items():
        assert_close(gradients[name], parameter.grad, 1e-6)
    assert list(map(id, module.parameters())) == list(map(id, before))


def test_a_curvature_is_read_in_the_precision_of_its_module():
    module = GraphNetwork()
    module.space.set_weights([np.array(0.5)])
    assert_close(module.double().space.curvature, -np.exp(0.5), 1e-15)
    assert_close(module.bfloat16().space.curvature, -np.exp(0.5), 1e-6)


def test_autocast_does_not_narrow_a_convolution():
    layer, x = layers.HyperbolicConv2D(3, 2, Poincare()), torch.rand(2, 3, 4, 2) / 2

    def value_and_gradient():
        y = layer(x)
        return y, *torch.autograd.grad(y.sum(), layer.kernel.value)

    expected = value_and_gradient()
    with torch.autocast("cpu", torch.bfloat16):
        for ours, theirs in zip(value_and_gradient(), expected, strict=True):
            assert_close(ours, theirs, 1e-5)
