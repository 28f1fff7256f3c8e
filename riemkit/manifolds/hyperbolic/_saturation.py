"""Where points of the ball, the hyperboloid and the projected sphere saturate."""

from riemkit.backend import Tensor
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.numerics._norms import clip_length

# In the ball, points saturate at |x| = (1 − margin) radius. A wider margin costs embeddings their
# depth, and a narrower one leaves too few numbers between a point and the rim for it to move.
MARGIN = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 1e-5, "float64": 1e-14}
# On the hyperboloid, at this length of the spatial part, in radii, whose cube is still in range.
FARTHEST = {"float32": 1e12, "float64": 1e80}
# Its `retr` goes no farther out than the ball does: there one rounding moves a point by 0.01 radii.
DEEPEST = {"float32": 1e5, "float64": 1e14}
# On the projected sphere, at this many radii, whose fourth power is still in range. The point at
# infinity is then less than a rounding error away.
NEAR_INFINITY = {"float16": 1e4, "bfloat16": 1e9, "float32": 1e9, "float64": 1e75}


def slack(dtype: str) -> float:
    """The fraction by which a length may pass its limit, so that rounding clips no point twice."""
    return 4 * epsilon(dtype)


def within(x: Tensor, limit: Tensor) -> Tensor:
    """`x`, no longer than `limit` but for that slack."""
    return clip_length(x, limit, slack=slack(dtype_of(x)))


def inside_rim(x: Tensor, radius: Tensor, dtype: str) -> Tensor:
    """`x`, no nearer to the rim of the ball than the margin of `dtype`."""
    return within(x, constant(1 - MARGIN[dtype], x) * radius)
