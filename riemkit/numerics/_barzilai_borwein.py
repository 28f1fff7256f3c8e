"""The step sizes of Barzilai and Borwein (1988), for gradient descent.

For the last step `s` and the change `y` of the gradient over it, the long step size is
`⟨s, s⟩ / ⟨s, y⟩` and the short one `⟨s, y⟩ / ⟨y, y⟩`. The functions take those inner products, as
tensors or as NumPy arrays.
"""

from riemkit.backend import Tensor, namespace

# The numbers that `inverse_adaptive_step` keeps: the logarithm of the factor that relaxes its test,
# and the inverses of the last five short step sizes. They start as zeros.
HISTORY_SIZE = 6


def inverse_short_step(sy: Tensor, yy: Tensor) -> Tensor:
    """The inverse of the short step size, or 0 where the cost is not convex along `s`."""
    xp, is_convex = namespace(sy), sy > 0
    return xp.where(is_convex, yy / xp.where(is_convex, sy, xp.ones_like(sy)), xp.zeros_like(sy))


def inverse_adaptive_step(
    ss: Tensor, sy: Tensor, yy: Tensor, history: Tensor
) -> tuple[Tensor, Tensor]:
    """The inverse of the step size of the rule ABBmin, where `sy > 0`, and the new history.

    That rule, of Frassoldati, Zanni and Zanghirati (2008), takes the long step size when it is
    close to the short one, and otherwise the least of the recent short ones. Here each short step
    relaxes the test, or rounding could keep a run to short steps for ever.
    """
    xp, relaxation = namespace(history), history[0]
    recent = xp.concatenate([inverse_short_step(sy, yy)[None], history[1:-1]])
    is_long = sy / ss * xp.exp(relaxation) > 0.75 * (yy / sy)
    relaxation = xp.where(is_long, xp.maximum(relaxation - 0.5, 0), relaxation + 0.125)
    inverse = xp.where(is_long, sy / ss, xp.max(recent, axis=0))
    return inverse, xp.concatenate([relaxation[None], recent])
