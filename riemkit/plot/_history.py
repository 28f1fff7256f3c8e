"""The progress of solvers."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from riemkit.plot._axes import drawing, styled
from riemkit.solvers import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TITLES = {"grad_norm": "gradient norm", "cost": "cost"}


def history(
    results: Result | Mapping[str, Result],
    *,
    field: Literal["grad_norm", "cost"] | None = None,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """Draw the gradient norm or the cost of a solver's runs, against the iteration.

    A batched result gives a line for each problem, all of one colour. A dot marks where each run
    ended. The gradient norm has a logarithmic axis, on whose lower edge a triangle stands for 0.

    Args:
        results: One result, or a dict of them, whose keys make the legend.
        field: `"grad_norm"` or `"cost"`. The default is the first, unless a run has no gradient.
        ax: Plain axes to draw on. By default, a new figure.
        **style: Options of `Axes.plot`, such as `color` and `linestyle`.

    Returns:
        The axes.

    Examples:
        >>> import riemkit
        >>> sphere = riemkit.manifolds.Sphere()
        >>> result = riemkit.minimize(lambda x: x[2], [0.6, 0.0, 0.8], sphere)
        >>> history({"L-BFGS": result}).get_yscale()
        'log'
    """
    if field is not None and field not in _TITLES:
        raise ValueError(f"`field` must be 'grad_norm' or 'cost'; got {field!r}.")
    named: Mapping[Any, Result] = results if isinstance(results, Mapping) else {None: results}
    for result in named.values():
        if not isinstance(result, Result):
            raise TypeError(
                "`results` must be a result of `minimize`, or a dict of them; got "
                f"{type(result).__name__}."
            )
    lacks_gradient = any(np.isnan(r.history["grad_norm"]).all() for r in named.values())
    if field == "grad_norm" and lacks_gradient:
        raise ValueError('A run without a gradient has no "grad_norm" to draw. Use field="cost".')
    field = field or ("cost" if lacks_gradient else "grad_norm")
    with drawing(ax, "A history") as axes:
        for name, result in named.items():
            _draw_runs(axes, result, field, style if name is None else style | {"label": str(name)})
        if field == "grad_norm":
            axes.set_yscale("log")
        axes.set(xlabel="iteration", ylabel=_TITLES[field])
        if axes.get_xscale() == "linear":
            axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        if named.keys() - {None}:
            for handle in axes.legend(loc="upper right").legend_handles:
                handle.set_alpha(1)
    return axes


def _draw_runs(ax: Any, result: Result, field: str, style: dict[str, Any]) -> None:
    columns = result.history[field].reshape(len(result.history), -1).T
    runs = [run[: n + 1] for run, n in zip(columns, np.ravel(result.iterations), strict=True)]
    ends = {} if "marker" in style else {"marker": "o", "markersize": 4, "markevery": [-1]}
    style = styled("line", style, alpha=min(1, 0.05 + 2 / np.sqrt(len(runs))), **ends)
    for run in runs:
        zeros = np.flatnonzero((run == 0) & (field == "grad_norm"))
        # A line to 0 leaves by the lower edge, but zeros alone give a logarithmic axis no range.
        (line,) = ax.plot(run * np.nan if len(zeros) == len(run) else run, **style)
        style |= {"color": line.get_color(), "label": None}
        if len(zeros):
            edge = {"transform": ax.get_xaxis_transform(), "clip_on": False}
            ax.plot(zeros, np.zeros(len(zeros)), "v", color=line.get_color(), **edge)
