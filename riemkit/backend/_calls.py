"""Calls that automatic differentiation does not look into, and custom derivatives for them."""

import abc
from collections.abc import Callable, Sequence
from typing import TypeAlias

from riemkit.backend._types import F, Tensor

# From the positions of the wanted inputs, the cotangent and all inputs, to the wanted gradients.
Pullback: TypeAlias = Callable[..., Sequence[Tensor]]

NO_HIGHER_DERIVATIVE = (
    "A Solver has first derivatives in reverse mode only: no second derivative, and no forward "
    "mode. Take finite differences of its gradient or its result."
)


class Calls(abc.ABC):
    """What a `Solver` needs of a backend. It is the member `calls` of `native`."""

    def in_python(self, function: F) -> F:
        """`function`, kept from the compilers that read or rewrite Python code."""
        return function

    @abc.abstractmethod
    def compile(self, function: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
        """Compile a pure function of tensors of fixed shapes. Its results have no derivative.

        It can be called eagerly and under any transformation, and may loop and use `gradients`.
        """

    @abc.abstractmethod
    def gradients(self, function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
        """The gradient of `sum(function(*tensors))` in each, or zeros. Calls may be nested."""

    @abc.abstractmethod
    def with_pullback(self, value: Tensor, inputs: Sequence[Tensor], pullback: Pullback) -> Tensor:
        """The constant `value` as a function of `inputs`, with a custom vector-Jacobian product.

        In eager code `pullback` gets values, and so may raise. Forward mode and second derivatives
        are refused.
        """

    @abc.abstractmethod
    def is_tracked(self, tensor: Tensor) -> bool:
        """Whether `tensor` is being traced, or a derivative in it may be asked for."""

    @abc.abstractmethod
    def captures(self, function: Callable[..., Tensor], *tensors: Tensor) -> list[Tensor]:
        """Tensors of which one `is_tracked` if `function` reads a tracked one beside these."""
