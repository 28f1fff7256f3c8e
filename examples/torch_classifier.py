"""Classify points on spirals with a plain PyTorch module that has weights on two manifolds.

Run it as `python examples/torch_classifier.py`.
"""

import os

os.environ["KERAS_BACKEND"] = "torch"

import torch
from torch import nn

import riemkit
from riemkit.manifolds import Poincare, Stiefel
from riemkit.torch import RiemannianAdam

CLASSES, WIDTH = 3, 32


class Classifier(nn.Module):
    """An orthogonal layer, and a prototype in the Poincaré ball for each class."""

    def __init__(self) -> None:
        super().__init__()
        self.ball = Poincare()
        self.first, self.hidden = nn.Linear(2, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.last = nn.Linear(WIDTH, 2)
        self.prototypes = nn.Parameter(0.1 * torch.randn(CLASSES, 2))
        riemkit.assign_to_manifold(self.hidden.weight, Stiefel())
        riemkit.assign_to_manifold(self.prototypes, self.ball)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        points = self.ball.exp0(self.last(self.hidden(self.first(x).relu()).relu()))
        return -self.ball.dist(points[:, None], self.prototypes)


def spirals(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy points on one spiral for each class, and their labels."""
    labels, radius = torch.randint(CLASSES, (count,)), 0.3 + 2 * torch.rand(count)
    angle = 2 * torch.pi * labels / CLASSES + 2 * radius + 0.1 * torch.randn(count)
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), labels


def main(steps: int = 200) -> float:
    """Train the classifier, and return its accuracy on new points."""
    torch.manual_seed(0)
    model = Classifier()
    optimizer = RiemannianAdam(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.03, total_steps=steps)
    for _ in range(steps):
        x, labels = spirals(128)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
        scheduler.step()
    x, labels = spirals(1000)
    return float((model(x).argmax(dim=1) == labels).float().mean())


if __name__ == "__main__":
    print(f"accuracy: {main():.3f}")
