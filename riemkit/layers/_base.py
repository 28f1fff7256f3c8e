"""What the geometric layers share: precision, weights on manifolds, and checks of their input."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import keras
import numpy as np
from keras import ops

from riemkit._config import constructor_arguments, is_builtin_class, serialized
from riemkit.backend import Tensor, Variable, native
from riemkit.backend.dtypes import as_tensor, dtype_of, is_integer, require_float, working_dtype
from riemkit.layers._masks import full_mask
from riemkit.layers._precision import is_rounded_by_policy, unrounded
from riemkit.manifolds import Manifold
from riemkit.manifolds.protocol import Shape, static_shape
from riemkit.numerics._norms import every
from riemkit.numerics._refusal import refuse_where
from riemkit.variable import ManifoldInitializer, OnManifold
from riemkit.variable._initializer import Projected

InputShape: TypeAlias = Sequence[int | None]


class GeometricLayer(keras.layers.Layer):
    """A layer that stores and computes in float32 or float64, whatever the dtype policy."""

    _needs_32_bits = False  # Whether its input is points that 16 bits do not hold.
    _has_weights = True  # Whether `build` may add any.

    def __init__(self, *args: Any, dtype: Any = None, **kwargs: Any) -> None:
        super().__init__(*args, dtype=self._full_precision(dtype), **kwargs)
        self.supports_masking = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args:
            args = (self._full_precision_input(args[0]), *args[1:])
        elif "inputs" in kwargs:
            kwargs["inputs"] = self._full_precision_input(kwargs["inputs"])
        return super().__call__(*args, **kwargs)

    def _full_precision_input(self, x: Any) -> Any:
        """The input as it was before a policy rounded it. Raises if that is lost and matters."""
        x = unrounded(x)
        if self._needs_32_bits and is_rounded_by_policy(x):
            raise ValueError(
                f"{type(self).__name__} {self.name!r} got points that the dtype policy has rounded "
                f"to {dtype_of(x)}, which can move them far. Give dtype='float32' to the layer "
                "that returns them, and to any layer or subclassed model that they pass through."
            )
        if isinstance(x, np.ndarray) and self.compute_dtype == "float64":
            return as_tensor(x, "float64")  # On JAX, Keras would go by way of float32.
        return x

    @property
    def dtype_policy(self) -> keras.DTypePolicy:
        """The layer's policy. It is never 16-bit, as that rounding moves points off manifolds."""
        return super().dtype_policy

    @dtype_policy.setter
    def dtype_policy(self, value: Any) -> None:
        keras.layers.Layer.dtype_policy.fset(self, self._full_precision(value))

    def quantize(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refused, in the way that makes `model.quantize` skip this layer and say so."""
        raise NotImplementedError(f"{type(self).__name__} {_NO_QUANTIZATION}")

    def get_config(self) -> dict[str, Any]:
        """The arguments that rebuild this layer."""
        config = super().get_config()
        return config | serialized({n: v for n, v in self._arguments().items() if n not in config})

    def _arguments(self) -> dict[str, Any]:
        """The constructor's arguments. A user's subclass adds its own, as to any Keras layer."""
        own = next(filter(is_builtin_class, type(self).__mro__))
        return {name: getattr(self, name) for name in constructor_arguments(own)}

    def _full_precision(self, dtype_or_policy: Any) -> str:
        policy = keras.dtype_policies.get(dtype_or_policy)
        if policy.quantization_mode:
            raise ValueError(f"{type(self).__name__} {_NO_QUANTIZATION} Use a float `dtype`.")
        return working_dtype(require_float(policy.variable_dtype, "`dtype`", in_keras=True))

    def _floats(self, value: Tensor | Variable) -> Tensor:
        """An input or a weight as a tensor of the layer's type. Keras leaves integers alone."""
        if "complex" in dtype_of(value):
            require_float(
                dtype_of(value), f"The input of {type(self).__name__} {self.name!r}", in_keras=True
            )
        return ops.cast(native.read(value), self.compute_dtype)

    def _add_points(
        self, manifold: Manifold, *, initializer: Callable[..., Tensor] | None, **options: Any
    ) -> Variable:
        """A weight that starts on `manifold`: at random, or nearest to what `initializer` gives."""
        initializer = initializer or ManifoldInitializer(manifold)
        projected = Projected(manifold, initializer)
        options |= {"initializer": projected, "constraint": OnManifold(manifold)}
        with native.outside_trace():
            return super().add_weight(**options)

    def _refuse_outside(self, manifold: Manifold, x: Tensor, mask: Tensor | None) -> Tensor:
        """`x`, unless a point has no projection. One that is masked, or all zeros, is padding."""
        outside = manifold.unchecked().has_no_projection(ops.stop_gradient(x))
        if outside is None:
            return x
        if native.is_concrete(outside) and not ops.any(outside):
            return x
        is_padding = every(ops.equal(x, 0), manifold.ndims)[(..., *[0] * manifold.ndims)]
        if (keep := full_mask(mask, x, manifold.ndims)) is not None:
            is_padding = is_padding | ~keep
        return refuse_where(
            outside & ~is_padding,
            x,
            lambda index: (
                f"{type(self).__name__} {self.name!r}: `inputs{list(index)}` lies outside "
                f"{manifold!r}. Put a layer before it that gives points: ExpMap0 for the ball, or "
                "ReEig for positive definite matrices. Mask it if it is padding."
            ),
        )

    def _expect(self, input_shape: Any, wanted: str, *, rank: int, known: int) -> Shape:
        """Check the input's shape, set `input_spec` from it, and return it.

        Args:
            input_shape: What Keras gave to `build`.
            wanted: The accepted shapes in words, for the error.
            rank: The least number of axes.
            known: How many of the last sizes must be known, and the same in every call.
        """
        sizes = [] if input_shape is None else list(input_shape)
        if len(sizes) < rank or not all(n is None or is_integer(n, least=0) for n in sizes):
            self._refuse(input_shape, wanted)
        shape = static_shape(sizes)
        fixed = {axis: shape[axis] for axis in range(-known, 0)}
        if not all(fixed.values()):
            self._refuse(shape, f"{wanted}, with sizes that are known and not 0")
        self.input_spec = keras.InputSpec(min_ndim=rank, axes=fixed)
        return shape

    def _refuse(self, shape: Any, wanted: str) -> NoReturn:
        raise ValueError(
            f"{type(self).__name__} {self.name!r} needs an input of shape {wanted}; got {shape}."
        )


_NO_QUANTIZATION = "refuses quantization, which would take points off their manifold."
