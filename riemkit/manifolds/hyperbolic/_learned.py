"""The models of constant curvature, with a curvature that is read from a layer at each call."""

from typing import Any, ClassVar

from riemkit.backend import Tensor
from riemkit.manifolds.hyperbolic._hyperboloid import Hyperboloid
from riemkit.manifolds.hyperbolic._poincare import Poincare
from riemkit.manifolds.hyperbolic._stereographic import Stereographic


class Learned:
    """A mixin that makes a model's curvature that of `source`, so that it is never out of date.

    A method runs on a copy of the manifold, which is a plain `model` with the present curvature.
    """

    model: ClassVar[Any]
    source: Any
    has_tensor_parameters = True

    def __init__(self, source: Any) -> None:
        object.__setattr__(self, "source", source)

    @property
    def curvature(self) -> Tensor:
        return self.source.curvature

    def __repr__(self) -> str:
        return f"{self.model.__name__}(curvature=<LearnedCurvature {self.source.name!r}>)"

    def _copy_with(self, **attributes: Any) -> Any:
        return self.model()._copy_with(**({"curvature": self.curvature} | attributes))

    def _arguments(self) -> dict[str, Any]:
        return {"curvature": self.curvature}

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Any:
        return cls.model(**arguments)


class LearnedPoincare(Learned, Poincare):
    model = Poincare


class LearnedHyperboloid(Learned, Hyperboloid):
    model = Hyperboloid


class LearnedStereographic(Learned, Stereographic):
    model = Stereographic


LEARNED: dict[type, Any] = {
    kind.model: kind for kind in (LearnedPoincare, LearnedHyperboloid, LearnedStereographic)
}
