"""The Riemannian trust-region method of Absil, Baker and Gallivan (2007)."""

from typing import NamedTuple

from keras import ops

from riemkit.backend import Tensor
from riemkit.numerics._scalar import clamp
from riemkit.solvers._batch import branch, select
from riemkit.solvers._method import Method, Point, Scale, Trial, Verdict
from riemkit.solvers._scale import first_length
from riemkit.solvers._trial import is_finite

_MOST_PRODUCTS = 1000


class Model(NamedTuple):
    """Truncated conjugate gradients on `⟨g, step⟩ + ⟨step, H step⟩ / 2`, within the radius."""

    radius: Tensor
    step: Tensor
    length: Tensor  # Of the step.
    value: Tensor  # Of the model there.
    residual: Tensor  # The model's gradient there.
    residual2: Tensor
    direction: Tensor  # Of length 1.
    stride: Tensor  # Its length in the recurrence.
    products: Tensor
    is_solved: Tensor


class TrustRegion(Method[Model]):
    """A round is a Hessian product, as a difference of gradients, or the trial of a solved step."""

    def start(self, point: Point, scale: Scale) -> Model:
        radius = ops.maximum(scale.size / 4, first_length(self.space, point, scale))
        return self._model(point, radius)

    def ask(self, state: Model, point: Point, scale: Scale) -> tuple[Tensor, Tensor]:
        nudge = self._spacing(state, scale) * state.direction
        return select(state.is_solved, state.step, nudge), state.step[None][:0]

    def tell(self, state: Model, point: Point, scale: Scale, trial: Trial) -> tuple[Model, Verdict]:
        no = ops.zeros_like(state.is_solved)
        return branch(
            state.is_solved,
            lambda: self._judged(state, point, trial),
            lambda: (self._improved(state, point, scale, trial), Verdict(no, no, no)),
        )

    def _model(self, point: Point, radius: Tensor) -> Model:
        g, norm, zero = point.gradient, point.norm, self.space.full(0)
        return Model(
            radius=radius,
            step=ops.zeros_like(g),
            length=zero,
            value=zero,
            residual=g,
            residual2=norm * norm,
            direction=-g / norm,
            stride=norm,
            products=zero,
            is_solved=self.space.full(False, "bool"),
        )

    def _judged(self, state: Model, point: Point, trial: Trial) -> tuple[Model, Verdict]:
        outcome = trial.outcome()
        agreement = outcome.change / state.value
        moves = (agreement > 0.1) & (state.value < 0)
        kept = select(agreement > 0.75, ops.maximum(state.radius, 2 * state.length), state.radius)
        # A model that is far too curved comes from differences over too long a distance.
        kept = select(agreement > 1.5, ops.maximum(state.radius / 16, 2 * state.length), kept)
        radius = select(moves & (agreement > 0.25), kept, state.length / 4)
        verdict = Verdict(moves, state.is_solved, ~moves & outcome.is_tiny)
        return self._model(select(moves, trial.point, point), radius), verdict

    def _improved(self, state: Model, point: Point, scale: Scale, trial: Trial) -> Model:
        space, x, d, step, r = self.space, point.x, state.direction, state.step, state.residual
        hd = trial.swing / self._spacing(state, scale)
        hd = select(is_finite(trial.point), hd, ops.zeros_like(hd))
        curvature, along, slope = space.inners(x, (d, hd), (d, step), (d, r))

        room = ops.relu((state.radius - state.length) * (state.radius + state.length))
        to_edge = ops.sqrt(along * along + room) - along
        is_inside = -slope < curvature * to_edge
        t = select(is_inside, -slope / curvature, to_edge)
        step, r = step + t * d, space.manifold.proju(x, r + t * hd)
        length2, residual2, overlap = space.inners(x, (step, step), (r, r), (r, d))

        keep = residual2 / state.residual2 * state.stride
        stride = ops.sqrt(residual2 - 2 * keep * overlap + keep * keep)
        is_done = (ops.sqrt(residual2) <= self._enough(point, scale)) | (
            state.products >= min(2 * space.size, _MOST_PRODUCTS)
        )
        return state._replace(
            step=step,
            length=ops.sqrt(length2),
            value=state.value + t * (slope + t * curvature / 2),
            residual=r,
            residual2=residual2,
            direction=(keep * d - r) / stride,
            stride=stride,
            products=state.products + 1,
            is_solved=is_done | ~is_inside | ~(stride > 0),
        )

    def _spacing(self, state: Model, scale: Scale) -> Tensor:
        """Midway, in ratio, between the rounding of x and the length over which the model holds."""
        rounding = self.space.epsilon * ops.maximum(scale.size, state.radius)
        holds = ops.maximum(state.radius, ops.minimum(scale.size, self.space.full(1)))
        widest = ops.maximum(state.radius / 16, 64 * rounding)
        return ops.minimum(ops.sqrt(rounding) * ops.sqrt(holds), widest)

    def _enough(self, point: Point, scale: Scale) -> Tensor:
        """The residual that gives quadratic convergence, where the products can resolve it."""
        space, typical = self.space, scale.curvature * scale.size
        fraction = clamp(point.norm / typical, space.full(4 * space.epsilon**0.5), space.full(0.1))
        return ops.maximum(
            fraction * point.norm, ops.maximum(scale.tol / 2, space.epsilon * typical)
        )
