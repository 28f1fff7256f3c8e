"""A curvature that is trained with the layers that share it."""

import contextvars
import math
from collections.abc import Callable
from typing import Any, Self

import keras

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant
from riemkit.backend.keras_internals import wrap
from riemkit.layers._base import GeometricLayer
from riemkit.manifolds import Manifold, Stereographic
from riemkit.manifolds.protocol import LEARNED, as_manifold
from riemkit.numerics._scalar import clamp

# A negative curvature stays from −1e-12 to −1e12, where float32 holds the squares of all points.
_LIMIT = 1e12

# While a model is rebuilt: the curvatures that have been, by the `shared_id` of their configs.
_rebuilt: contextvars.ContextVar[dict[int, Any]] = contextvars.ContextVar("rebuilt")


@keras.saving.register_keras_serializable(package="riemkit")
class LearnedCurvature(GeometricLayer):
    """A trainable curvature. Give it to layers in place of their manifold.

    Layers that pass points to one another must share one. Their weights that are points, such as
    biases, are then stored as plain features at the origin, which stay valid as the space changes.
    See Chami et al., "Hyperbolic graph convolutional neural networks" (2019).

    On the ball and the hyperboloid the one weight is `log(−curvature)`, so the curvature keeps its
    sign under any optimizer. It stays from −1e12 to −1e-12. On `Stereographic` the weight is the
    curvature itself, which may cross 0.

    Args:
        manifold: A `Poincare`, `Hyperboloid` or `Stereographic`, with the curvature to start from.

    Attributes:
        manifold: The manifold, for use in a layer or a loss of your own. Each of its methods reads
            the present curvature, and passes a gradient to it.
        start: The manifold that was given.

    Examples:
        >>> from riemkit.layers import ExpMap0, HyperbolicMLR
        >>> from riemkit.manifolds import Poincare
        >>> ball = LearnedCurvature(Poincare(-0.5))
        >>> model = keras.Sequential([keras.Input((4,)), ExpMap0(ball), HyperbolicMLR(3, ball)])
        >>> sorted(weight.name for weight in model.trainable_weights)
        ['kernel', 'log_curvature', 'offsets']
    """

    def __init__(self, manifold: Manifold | dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        start: Any = as_manifold(manifold, constant=False)
        if type(start) not in LEARNED or start.has_tensor_parameters:
            raise TypeError(
                "LearnedCurvature: `manifold` must be a Poincare, a Hyperboloid or a "
                f"Stereographic, with a number as its curvature; got {start!r}."
            )
        self._is_negative = not isinstance(start, Stereographic)
        if self._is_negative and not 1 / _LIMIT <= -start.curvature <= _LIMIT:
            raise ValueError(
                f"LearnedCurvature: the curvature must be from {-_LIMIT:g} to {-1 / _LIMIT:g}; "
                f"got {start.curvature}."
            )
        self.start, self.manifold = start, LEARNED[type(start)](self)
        value = math.log(-start.curvature) if self._is_negative else start.curvature
        with native.outside_trace():
            self._weight = self.add_weight(
                name="log_curvature" if self._is_negative else "curvature",
                shape=(),
                initializer=keras.initializers.Constant(value),
                autocast=False,
            )
        self.built = True

    @property
    def curvature(self) -> Tensor:
        """The present curvature, as a scalar tensor."""
        value = ops.cast(native.read_weight(self, self._weight), self.compute_dtype)
        if not self._is_negative:
            return value
        bound = constant(math.log(_LIMIT), value)
        return -ops.exp(clamp(value, -bound, bound))

    def get_config(self) -> dict[str, Any]:
        """The arguments that rebuild this layer, and a number that its users' configs share."""
        return super().get_config() | {"shared_id": id(self)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """The curvature that `config` describes. Within one model, each is made only once."""
        config, made = dict(config), _rebuilt.get({})
        if (key := config.pop("shared_id", None)) is None:
            return cls(**config)
        if key not in made:
            made[key] = cls(**config)
        return made[key]

    def _arguments(self) -> dict[str, Any]:
        return {"manifold": self.start}


def keep_shared_in_copies() -> None:
    """Have the layers of a loaded, cloned or rebuilt model share what those of the original did.

    Keras notes a shared object only in a `.keras` file, and there not across nested models.
    """
    wrap("rebuild_layers", _sharing)


def _sharing(rebuild: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    outer = _rebuilt.set(_rebuilt.get({}))
    try:
        return rebuild(*args, **kwargs)
    finally:
        _rebuilt.reset(outer)
