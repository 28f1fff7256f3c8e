import pickle

import keras
import numpy as np
import pytest
from matplotlib import pyplot

from riemkit import plot
from riemkit.manifolds import Hyperboloid, Poincare, Sphere, Stereographic
from tests.support import BACKEND, assert_close, tensor, variable

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
DISC, SPHERE = Poincare(), Sphere()


def directions(count, dim):
    x = np.random.default_rng(0).normal(size=(count, dim))
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def in_disc(count):
    return directions(count, 2) * np.random.default_rng(1).uniform(0.2, 0.99, (count, 1))


def disc_distance(x, y):
    x2, y2, offset2 = (np.square(z).sum(axis=-1) for z in (x, y, x - y))
    return 2 * np.arcsinh(np.sqrt(offset2 / (1 - x2) / (1 - y2)))


def curves(ax):
    drawn = ax.collections[0]
    return drawn.places if ax.name == "3d" else np.array(drawn.get_segments())


def pixels(figure):
    figure.canvas.draw()
    return np.array(figure.canvas.buffer_rgba(), float)[..., :3] / 255


@pytest.mark.parametrize("radius", [1, 0.5, 10])
def test_geodesics_of_the_disc_are_shortest_and_meet_the_rim_at_right_angles(radius):
    x, y = in_disc(40).reshape(2, 20, 2)
    ax = plot.geodesics(Poincare(-1 / radius**2), radius * x, radius * y)
    assert ax.patches[0].radius == pytest.approx(radius)
    assert radius < ax.get_xlim()[1] < 1.2 * radius
    for arc, a, b in zip(curves(ax) / radius, x, y, strict=True):
        assert_close(arc[[0, -1]], [a, b], 1e-12)
        centre = np.linalg.solve([2 * a, 2 * b], [1 + a @ a, 1 + b @ b])
        assert_close(np.square(arc - centre).sum(axis=1), centre @ centre - 1, rtol=1e-9)
        assert_close(disc_distance(arc[:-1], arc[1:]).sum(), disc_distance(a, b), rtol=1e-9)


def test_the_hyperboloid_is_drawn_in_the_disc():
    depths, around = np.array([[0], [0.7], [3], [60]]), directions(4, 2)
    x = np.hstack([np.cosh(depths), np.sinh(depths) * around]) / 2
    ax = plot.points(Hyperboloid(-4.0), x)
    assert_close(ax.collections[0].get_offsets().data, np.tanh(depths / 2) * around / 2, 1e-12)


def test_geodesics_at_the_rim_and_of_no_length():
    rim = [[0, 1], [-1, 0], [1, 0], [1 + 1e-7, 0]]
    quarter, diameter, *dots = curves(plot.geodesics(DISC, [1, 0], rim))
    assert_close(np.linalg.norm(quarter - 1, axis=1), 1, 1e-12)
    assert_close(diameter[:, 1], 0, 1e-12)
    assert_close(np.array(dots) - [1, 0], 0, 1e-6)


@pytest.mark.parametrize("dim", [2, 3])
def test_geodesics_of_the_sphere_are_the_shorter_great_arcs(dim):
    x, y = directions(40, dim).reshape(2, 20, dim)
    y[:3] = x[0], -x[1], -x[2] + 1e-11
    arcs = curves(plot.geodesics(SPHERE, x, y))
    assert_close(arcs[:, [0, -1]], np.stack([x, y], axis=1), 1e-10)
    assert_close(np.linalg.norm(arcs, axis=-1), 1, 1e-12)
    assert (np.linalg.matrix_rank(arcs, tol=1e-10) <= 2).all()
    lengths = np.linalg.norm(np.diff(arcs, axis=1), axis=-1).sum(axis=1)
    assert_close(lengths, np.arccos(np.vecdot(x, y).clip(-1, 1)), 1e-3)


def test_edges_join_their_nodes_in_one_collection_with_labels_at_their_middles():
    x, pairs = in_disc(500), np.random.default_rng(0).integers(500, size=(3000, 2))
    ax = plot.edges(DISC, x, tensor(pairs, "int32"), labels={7: "is a"}, lw=3, colors="red")
    assert len(ax.collections) == 1
    assert_close(curves(ax)[:, [0, -1]], x[pairs], 1e-12)
    assert ax.collections[0].get_linewidth() == [3]
    assert ax.collections[0].get_color().tolist() == [[1, 0, 0, 1]]
    (label,), (a, b) = ax.texts, x[pairs[7]]
    middle = np.array(label.xy)
    assert label.get_text() == "is a"
    assert_close(np.linalg.norm(middle - a), np.linalg.norm(middle - b), 1e-12)
    assert_close(disc_distance(a, middle) + disc_distance(middle, b), disc_distance(a, b), 1e-9)


def test_points_take_labels_on_the_users_axes_and_keep_a_zoom():
    x, ax = in_disc(4), pyplot.figure().add_subplot()
    assert plot.points(DISC, x, labels=["a", None, "", 0], ax=ax) is ax
    ax.set_xlim(0, 0.5)
    plot.points(DISC, x[1], labels="alone", ax=ax)
    expected = {"a": tuple(x[0]), "0": tuple(x[3]), "alone": tuple(x[1])}
    assert {text.get_text(): text.xy for text in ax.texts} == expected
    assert (len(ax.patches), ax.get_xlim(), len(pyplot.get_fignums())) == (1, (0, 0.5), 1)


def test_labels_in_bytes_are_decoded():
    ax = plot.points(DISC, in_disc(2), labels=np.array([b"dog", "café".encode()]))
    assert [text.get_text() for text in ax.texts] == ["dog", "café"]


def test_paths_are_marked_at_their_points_and_are_not_joined_to_each_other():
    x = in_disc(12).reshape(4, 3, 2)
    (line,) = plot.path(DISC, x).lines
    drawn = line.get_xydata()
    assert_close(drawn[:: line.get_markevery()], x.swapaxes(0, 1).reshape(-1, 2), 1e-12)
    length = np.nansum(disc_distance(drawn[:-1], drawn[1:]))
    assert_close(length, disc_distance(x[:-1], x[1:]).sum(), rtol=1e-9)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x, **style: plot.points(SPHERE, x, s=200, **style),
        lambda x, **style: plot.path(SPHERE, x, lw=8, **style),
        lambda x, **style: plot.edges(SPHERE, x, [(0, 1)], lw=8, **style),
    ],
    ids=["points", "path", "edges"],
)
def test_the_far_side_is_faint_in_each_view(draw):
    ax = draw([[0.8, 0.6, 0], [0.8, 0, 0.6]], color="red", label="in the legend")
    ax.legend().set_visible(False)

    def redness(azim):
        ax.view_init(elev=10, azim=azim)
        image = pixels(ax.figure)
        red = image[..., 0] - image[..., 1]
        return np.median(red[red > 0.1])

    assert_close([redness(0), redness(180), redness(20)], [1, 0.25, 1], 0.06)
    ax.legend()
    assert_close(pixels(pickle.loads(pickle.dumps(ax.figure))), pixels(ax.figure))


def test_the_outline_and_the_labels_follow_the_view():
    from mpl_toolkits.mplot3d.proj3d import proj_transform

    ax = plot.points(SPHERE, [0, 0, 1], labels="pole")
    for azim in (30, 200):
        ax.view_init(elev=0, azim=azim)
        ax.figure.canvas.draw()
        pole, (outline,) = proj_transform(0, 0, 1, ax.get_proj())[:2], ax.patches
        assert_close(np.array(ax.texts[0].xy), pole, 1e-12)
        assert_close(np.linalg.norm(np.subtract(pole, outline.center)), outline.radius, 1e-12)


def test_every_kind_of_input_gives_the_same_picture():
    x = in_disc(3).astype("float32")
    kinds = [x.tolist(), tensor(x), variable(x), list(map(tensor, x)), 1 * variable(x)]
    if BACKEND == "tensorflow":
        import tensorflow as tf

        kinds.append(tf.Variable(x))
    for given in kinds:
        assert_close(plot.points(DISC, given).collections[0].get_offsets().data, x)
    plot.points(SPHERE, keras.ops.cast(tensor(directions(50, 3), "float32"), "bfloat16"))
    assert plot.points(Poincare(variable(-0.25)), x).patches[0].radius == 2


@pytest.mark.parametrize("manifold", [DISC, Hyperboloid(), SPHERE], ids=repr)
def test_no_points_give_the_outline_alone(manifold):
    ax = plot.points(manifold, [], labels=[])
    plot.edges(manifold, [], [], ax=ax)
    plot.geodesics(manifold, [], [], ax=ax)
    plot.path(manifold, [], ax=ax)
    assert pixels(ax.figure).std() > 0.01
    assert len(ax.patches) == 1


@pytest.mark.parametrize("curvature", [-0.5, 0.0, 4.0])
def test_a_stereographic_geodesic_in_the_disc_the_plane_and_on_the_globe(curvature):
    space, (x, y) = Stereographic(curvature), in_disc(2)
    ax = plot.geodesics(space, x, y)
    [curve] = curves(ax)
    if curvature > 0:
        curve = curve[:, :2] / (1 + curve[:, 2:]) / curvature**0.5
    assert_close(curve[[0, -1]], [x, y], 1e-14)
    assert_close(space.dist(x, curve) + space.dist(curve, y), space.dist(x, y), 1e-13)
    if not curvature:
        assert ax.viewLim.count_contains(curve) == len(curve)
        assert ax.viewLim.width < 1.5 * abs(x[0] - y[0])
    with pytest.raises(ValueError, match="one finite curvature"):
        plot.points(Stereographic(np.array([curvature, 1])), x)
