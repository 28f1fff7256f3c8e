"""Time one whole training step of a small PyTorch model, in `riemkit.torch` and in geoopt.

The step is the forward pass, the backward pass and the update. Each model has the same code in
both libraries, but for the names of a manifold's methods.
"""

import argparse
import os

os.environ["KERAS_BACKEND"] = "torch"

from collections.abc import Callable
from typing import Any, NamedTuple

import geoopt
import torch
from steps import device, wait_for_torch
from timing import Contestant, heading, race
from torch import Tensor, nn

import riemkit
from riemkit import manifolds

ROWS, WIDTH, BATCH, NEGATIVES, CLASSES = 1000, 16, 256, 10, 10


class Library(NamedTuple):
    """How a library makes a parameter on a manifold, and its ball's `log0` and `dist`."""

    name: str
    parameter: Callable[[Tensor, str], nn.Parameter]
    log0: Callable[[Tensor], Tensor]
    dist: Callable[[Tensor, Tensor], Tensor]
    adam: Callable[..., Any]


def _tagged(value: Tensor, manifold: str) -> nn.Parameter:
    parameter = nn.Parameter(value)
    riemkit.assign_to_manifold(parameter, getattr(manifolds, manifold)())
    return parameter


def _of_geoopt(value: Tensor, manifold: str) -> nn.Parameter:
    kind = {"Poincare": geoopt.PoincareBall, "Stiefel": geoopt.EuclideanStiefel}[manifold]
    return geoopt.ManifoldParameter(value, manifold=kind())


_BALL, _PEER = manifolds.Poincare(), geoopt.PoincareBall().to(device())
LIBRARIES = [
    Library("riemkit", _tagged, _BALL.log0, _BALL.dist, riemkit.torch.RiemannianAdam),
    Library("geoopt", _of_geoopt, _PEER.logmap0, _PEER.dist, geoopt.optim.RiemannianAdam),
]


class Embedding(nn.Module):
    """A table in the ball, which ranks each row's partner against some negatives."""

    def __init__(self, library: Library) -> None:
        super().__init__()
        self.library = library
        self.table = library.parameter(0.05 * torch.randn(ROWS, WIDTH), "Poincare")
        self.ids = torch.randint(ROWS, (BATCH, 2 + NEGATIVES))

    def forward(self) -> Tensor:
        points = nn.functional.embedding(self.ids, self.table)
        return -(-self.library.dist(points[:, :1], points[:, 1:])).log_softmax(1)[:, 0].mean()


class Classifier(nn.Module):
    """A table in the ball, an orthonormal layer, and a plain one."""

    def __init__(self, library: Library) -> None:
        super().__init__()
        self.library = library
        self.table = library.parameter(0.05 * torch.randn(ROWS, 2 * WIDTH), "Poincare")
        self.frame = library.parameter(torch.linalg.qr(torch.randn(2 * WIDTH, WIDTH)).Q, "Stiefel")
        self.head = nn.Linear(WIDTH, CLASSES)
        self.ids, self.labels = torch.randint(ROWS, (BATCH,)), torch.randint(CLASSES, (BATCH,))

    def forward(self) -> Tensor:
        features = self.library.log0(nn.functional.embedding(self.ids, self.table))
        return nn.functional.cross_entropy(self.head((features @ self.frame).relu()), self.labels)


class Orthogonal(nn.Module):
    """Three orthonormal layers of 64 units, and a plain one."""

    def __init__(self, library: Library) -> None:
        super().__init__()
        frames = torch.linalg.qr(torch.randn(3, 64, 64)).Q
        self.frames = nn.ParameterList(library.parameter(q.clone(), "Stiefel") for q in frames)
        self.head = nn.Linear(64, CLASSES)
        self.inputs, self.labels = torch.randn(BATCH, 64), torch.randint(CLASSES, (BATCH,))

    def forward(self) -> Tensor:
        features = self.inputs
        for frame in self.frames:
            features = (features @ frame).relu()
        return nn.functional.cross_entropy(self.head(features), self.labels)


MODELS = {"hyperbolic embedding": Embedding, "classifier": Classifier, "orthogonal": Orthogonal}


def training(kind: Callable[[Library], nn.Module], library: Library) -> Contestant:
    """It is sound if the loss has fallen."""
    torch.manual_seed(0)
    model = kind(library)
    optimizer, first = library.adam(model.parameters(), lr=1e-3), model().item()

    def step() -> None:
        optimizer.zero_grad()
        model().backward()
        optimizer.step()
        wait_for_torch()

    return Contestant(library.name, lambda: step, lambda: model().item() < first)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30, help="timed steps of each contestant")
    rounds = max(parser.parse_args().rounds, 2)
    if device() != "cpu":  # A default device makes every call of PyTorch slower.
        torch.set_default_device(device())
    heading()
    for name, kind in MODELS.items():
        own, peer = race(name, rounds, *(training(kind, library) for library in LIBRARIES))
        print(f"  {peer / own:.2f} times as fast as geoopt" + "  MISSED" * (own > peer))


if __name__ == "__main__":
    main()
