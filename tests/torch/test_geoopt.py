"""Scripts for geoopt, ported as the guide says, follow geoopt's loss curves."""

import copy

import geoopt
import pytest
import torch
import torch_classifier
from torch import nn

import riemkit
import riemkit.torch
from riemkit.manifolds import Hyperboloid, Poincare, Sphere, Stiefel
from tests.torch.loops import assert_near, noise, parameter, run

STEPS = 200


def curve(optimizer, loss):
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        losses.append(value.item())
    return torch.tensor(losses, dtype=torch.float64)


def embedding(is_ported, name, is_sparse, **options):
    """A binary tree of 127 nodes in the ball, by the loss of Nickel and Kiela (2017)."""
    torch.manual_seed(0)
    table = nn.Embedding(127, 5, sparse=is_sparse)
    nn.init.uniform_(table.weight, -1e-3, 1e-3)
    if is_ported:
        ball = Poincare(curvature=-1.0)
        riemkit.assign_to_manifold(table.weight, ball)
        cls = getattr(riemkit.torch, f"Riemannian{name}")
    else:
        ball = geoopt.PoincareBall(c=1.0)
        table.weight = geoopt.ManifoldParameter(table.weight, manifold=ball)
        cls = getattr(geoopt.optim, f"{'Sparse' * is_sparse}Riemannian{name}")

    def loss():
        nodes = torch.randint(1, 127, (64, 1))
        others = torch.cat([(nodes - 1) // 2, (nodes + torch.randint(1, 127, (64, 10))) % 127], 1)
        return -(-ball.dist(table(nodes), table(others))).log_softmax(1)[:, 0].mean()

    return curve(cls(table.parameters(), **options), loss)


def network(is_ported, retraction="qr", **options):
    """A classifier of spirals, with an orthogonal hidden layer."""
    torch.manual_seed(0)
    hidden = nn.Linear(16, 16)
    nn.init.orthogonal_(hidden.weight)
    model = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), hidden, nn.Tanh(), nn.Linear(16, 3))
    if is_ported:
        riemkit.assign_to_manifold(hidden.weight, Stiefel(retraction=retraction))
    else:
        hidden.weight = geoopt.ManifoldParameter(hidden.weight, manifold=geoopt.EuclideanStiefel())
    x, labels = torch_classifier.spirals(256)
    cls = riemkit.torch.RiemannianAdam if is_ported else geoopt.optim.RiemannianAdam
    optimizer = cls(model.parameters(), **options)
    return curve(optimizer, lambda: nn.functional.cross_entropy(model(x), labels))


@pytest.mark.parametrize(
    ("script", "options", "tolerance"),
    [
        (embedding, {"name": "SGD", "is_sparse": True, "lr": 3.0}, 1e-4),
        (embedding, {"name": "Adam", "is_sparse": True, "lr": 0.02}, 0.02),
        (embedding, {"name": "Adam", "is_sparse": False, "lr": 0.02, "weight_decay": 1e-3}, 0.02),
        (network, {"lr": 0.02, "weight_decay": 1e-3}, 1e-4),
        (network, {"lr": 0.02, "weight_decay": 1e-3, "retraction": "polar"}, 3e-3),
    ],
)
def test_loss_curves(script, options, tolerance):
    ported, original = script(True, **options), script(False, **options)
    assert original[-10:].mean() < 0.6 * original[0]
    assert (ported / original - 1).abs().max() < tolerance


@pytest.mark.parametrize(
    ("ours", "theirs", "tolerance"),
    [
        (Sphere(), geoopt.Sphere(), 1e-12),
        (Stiefel(retraction="qr"), geoopt.EuclideanStiefel(), 1e-12),
        (Poincare(), geoopt.PoincareBall(), 1e-3),
        (Hyperboloid(), geoopt.Lorentz(), 1e-3),
    ],
    ids=lambda value: type(value).__name__,
)
def test_adam_resumes_from_geoopts_checkpoint(ours, theirs, tolerance):
    start = ours.projx(0.2 * noise(5, 3, seed=7))
    params = [geoopt.ManifoldParameter(start, manifold=theirs), parameter(noise(2))]
    original = geoopt.optim.RiemannianAdam(params, lr=0.01, amsgrad=True)
    run(original, range(3))
    copies = [parameter(params[0].data, ours), parameter(params[1])]
    ported = riemkit.torch.RiemannianAdam(copies)
    ported.load_state_dict(copy.deepcopy(original.state_dict()))
    for optimizer in (original, ported):
        run(optimizer, range(3, 6))
    assert_near([p.data for p in copies], [p.data for p in params], tolerance)


def test_a_parameter_that_was_not_ported_is_refused():
    param = geoopt.ManifoldParameter(torch.tensor([1.0, 0.0]), manifold=geoopt.Sphere())
    with pytest.raises(TypeError, match="assign_to_manifold"):
        run(riemkit.torch.RiemannianAdam([param]), [0])
