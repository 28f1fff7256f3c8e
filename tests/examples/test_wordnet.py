import re

import keras
import matplotlib.image
import numpy as np
import pytest
import wordnet
from hierarchy.edge_file import read_edges
from hierarchy.graph import Hierarchy, Link
from hierarchy.layout import rough_layout
from hierarchy.random_start import coarse_to_fine
from hierarchy.recipe import ANCESTORS, batches, epoch_shape
from hierarchy.scores import score, to_ball
from hierarchy.training import train

import riemkit
from tests import oracles
from tests.budget import beyond_tensorflow_share, share, slow_to_compile
from tests.support import assert_close, assert_same, only_on, run_python


def scores_by_definition(points, pairs):
    ball, ranks, precisions = oracles.Poincare(-1.0), [], []
    for node in set(pairs[:, 0]):
        ancestors = set(pairs[pairs[:, 0] == node, 1])
        others = sorted(
            set(range(len(points))) - {node}, key=lambda i: ball.dist(points[node], points[i])
        )
        places = [i + 1 for i, other in enumerate(others) if other in ancestors]
        ranks += [place - k for k, place in enumerate(places)]
        precisions.append(np.mean([(k + 1) / place for k, place in enumerate(places)]))
    return np.mean(ranks), np.mean(precisions)


@pytest.fixture(scope="module")
def bears():
    return read_edges(wordnet.MAMMALS).subtree("bear")


def test_scores_follow_their_definition(bears):
    points = oracles.BY_NAME["Poincare-1.0"].points(np.random.default_rng(0), len(bears.names))
    assert_close(list(score(points, bears.pairs)), scores_by_definition(points, bears.pairs), 1e-12)


@pytest.mark.parametrize("bad", [np.nan, 2.0])
def test_points_outside_the_ball_get_no_score(bad):
    with pytest.raises(ValueError, match="inside the unit ball"):
        score([[0.0, 0.0], [0.5, 0.0], [bad, 0.0]], np.array([[1, 0], [2, 0]]))


def test_an_epoch_sets_every_node_with_its_ancestors_against_the_rest():
    mammals = read_edges(wordnet.MAMMALS)
    related, stream = set(map(tuple, mammals.pairs)), batches(mammals, np.random.default_rng(0))
    epoch = [next(stream) for _ in range(epoch_shape(mammals)[0])]
    assert {node for ids, _ in epoch for node in ids[:, 0]} == set(mammals.pairs[:, 0])
    for (node, *rest), counts in zip(*epoch[-1], strict=True):
        assert all((node, ancestor) in related for ancestor in rest[:ANCESTORS])
        assert counts.tolist() == [s != node and (node, s) not in related for s in rest[ANCESTORS:]]


@pytest.mark.parametrize("dim", [2, 5])
def test_the_start_keeps_the_trees_of_a_forest_apart(dim):
    links = [Link(f"{t}.{i}", f"{t}.{(i - 1) // 3}") for t in range(20) for i in range(1, 13)]
    forest = Hierarchy.from_links(links)
    points = rough_layout(forest, dim, np.random.default_rng(0)).astype(float)
    norms, trees = np.linalg.norm(points, axis=1), [n.split(".")[0] for n in forest.names]
    assert (norms[forest.pairs[:, 0]] > norms[forest.pairs[:, 1]]).all()
    assert norms.max() < 1 - 1e-4
    roots = np.setdiff1d(forest.pairs[:, 1], forest.pairs[:, 0])
    nearest = roots[np.argmax(points @ points[roots].T, axis=1)]
    assert np.mean(np.take(trees, nearest) == trees) > 0.95


@pytest.mark.slow
@only_on("tensorflow")
@pytest.mark.parametrize("options", [[], ["--start", "random"]], ids=["default", "random"])
def test_the_demo_reaches_its_targets(tmp_path, options):
    result = run_python("examples/wordnet.py", "--out", tmp_path, *options)
    assert result.returncode == 0, result.stderr
    printed = re.search(r"mean rank (\S+), MAP (\S+)", result.stdout).groups()
    saved = np.load(tmp_path / "embedding.npz")
    assert (saved["points"].shape, saved["points"].dtype) == ((1182, 5), np.float32)
    rank, precision = score(saved["points"], saved["edges"])
    assert_close([rank, precision], np.array(printed, float), 1e-3)
    assert rank <= 1.26
    assert precision >= 0.98


@slow_to_compile
@pytest.mark.parametrize(("dim", "model"), [*share([(2, "Poincare")], []), (3, "Hyperboloid")])
@beyond_tensorflow_share
def test_a_hierarchy_of_ones_own(tmp_path, capsys, dim, model):
    edges, out = tmp_path / "edges.csv", tmp_path / "new" / "out"
    edges.write_text("child;parent\nb;a\nc;a\nd;b\n$x^$;b\nf;g\nh;h\n")
    options = f"--dim {dim} --epochs 30 --manifold {model.lower()}".split()
    wordnet.main([*options, "--edges", str(edges), "--out", str(out)])
    assert "epoch   30/30" in capsys.readouterr().out
    assert {p.name for p in out.iterdir()} == {"model.keras", "embedding.npz", "embedding.png"}
    saved = np.load(out / "embedding.npz")
    assert saved["names"].tolist() == ["$x^$", "a", "b", "c", "d", "f", "g", "h"]
    assert saved["edges"].tolist() == [[0, 1], [0, 2], [2, 1], [3, 1], [4, 1], [4, 2], [5, 6]]
    points = to_ball(saved["points"]) if model == "Hyperboloid" else saved["points"]
    assert points.shape == (8, dim)
    assert score(points, saved["edges"]).mean_average_precision > 0.9
    table = keras.saving.load_model(out / "model.keras").get_layer("points").embeddings
    assert riemkit.get_manifold(table) == getattr(riemkit.manifolds, model)()
    assert_same(table.numpy(), saved["points"])
    assert matplotlib.image.imread(out / "embedding.png")[..., :3].std() > 0.02


def test_bad_input_ends_with_a_message_and_writes_nothing(tmp_path, capsys):
    out = ["--out", str(tmp_path / "out")]
    with pytest.raises(SystemExit, match=r"error: .*missing\.csv: No such file"):
        wordnet.main(["--edges", str(tmp_path / "missing.csv"), *out])
    with pytest.raises(SystemExit):
        wordnet.main(["--dim", "0", *out])
    assert "--dim: must be an integer" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def first_points(hierarchy, **options):
    class Start(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.points = self.model.get_layer("points").embeddings.numpy().copy()

    train(hierarchy, dim=2, epochs=1, seed=0, callbacks=[start := Start()], **options)
    return start.points


@only_on("torch")
@pytest.mark.parametrize("model", [riemkit.manifolds.Poincare, riemkit.manifolds.Hyperboloid])
def test_training_starts_from_the_same_layout_at_any_curvature(bears, model):
    def distances(space):
        points = first_points(bears, space=space)
        return space.dist(points[0], points)

    assert_close(2 * distances(model(-4.0)), distances(model()), 1e-3)


@only_on("torch")
def test_a_random_start_is_near_the_origin_and_knows_nothing_of_the_links():
    chain, star = (
        first_points(
            Hierarchy.from_links(Link(str(i), str(up(i))) for i in range(1, 9)), start="random"
        )
        for up in (lambda i: i - 1, lambda i: 0)
    )
    assert_same(chain, star)
    assert 1e-5 < np.abs(chain).max() <= 1e-4


def test_a_random_start_draws_large_branches_first_and_relatives_last(bears):
    draw, sizes = coarse_to_fine(bears, 100, np.random.default_rng(0)), bears.descendant_counts
    ancestors = np.repeat(bears.pairs[:, 1:], 50, axis=0)

    def shares(step):
        drawn = draw(step, ancestors).ravel()
        return np.bincount(drawn, minlength=len(sizes)) / len(drawn)

    assert np.abs(shares(0) - sizes / sizes.sum()).max() < 0.01
    assert np.abs(shares(20) - 1 / len(sizes)).max() < 0.01
    relatives = zip(draw(99, ancestors)[:, 0], ancestors[:, 0], strict=True)
    assert set(relatives) == set(map(tuple, bears.pairs))
