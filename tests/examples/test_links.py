"""The link prediction example: its files, its samples, and a short run."""

import re

import links
import numpy as np
import pytest
import scipy.sparse
from graphs import network
from graphs.files import read_features, read_pairs
from graphs.graph import Graph, GraphError, generated, roc_auc
from sklearn.metrics import roc_auc_score

from tests.support import assert_close, assert_same, only_on

PAIRS = np.array([[0, 1], [2, 1], [0, 1]])


def as_set(pairs):
    return set(map(frozenset, np.reshape(pairs, (-1, 2)).tolist()))


@pytest.mark.parametrize(
    "text",
    [
        "0,1\n2,1\n0,1",
        "\ufeffsource,target\r\n0,1\r\n\r\n2,1\r\n0,1\r\n",
        'My graph\n"from node";"to node"\n"0";"1"\n2;1;\n0;1\n;;\n',
        "# 3 edges\n0\t1\n 2  1 # reversed\n0, 1\n",
        "0.0,1.000000000000000000e+00\n2.0,1.0\n0,1\n",
    ],
)
def test_pairs_are_read_in_order_as_people_save_them(text, tmp_path):
    (path := tmp_path / "pairs.csv").write_bytes(text.encode())
    assert_same(read_pairs(path, 3), PAIRS)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"0,1\n1,3\n", "line 2: ids count the 3 rows"),
        (b"-1,1\n", "from 0 to 2"),
        (b",a,b\n0,0,1\n", "line 2: .* no index or weight"),
        (b"0,1\n1,\n", "line 2: .* two whole numbers"),
        (b"0,x\n0,1\n", "line 1"),
        (b"nan,nan\n0,1\n", "line 1"),
        (b"0,1\n#N/A,1\n", "line 2"),
        (b"#REF!,#DIV/0!\n0,1\n", "line 1"),
        (b"0,1\n0.5,1\n", "line 2"),
        (b"0,1\nsource,target\n", "line 2"),
        (b"alice,bob\n", "no row of two integer ids"),
        ("0,1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_of_pairs_names_the_cause(content, cause, tmp_path):
    (path := tmp_path / "pairs.csv").write_bytes(content)
    with pytest.raises(GraphError, match=cause):
        read_pairs(path, 3)


def test_features_are_dense_or_sparse_and_finite(tmp_path):
    scipy.sparse.save_npz(tmp_path / "x.npz", scipy.sparse.csr_array(PAIRS))
    assert_close(read_features(tmp_path / "x.npz"), PAIRS)
    np.save(path := tmp_path / "x.npy", [True, False])
    assert_close(read_features(path), [[1], [0]])
    for value, cause in [
        ([[0], [np.nan]], "node 1"),
        (["a"], "real numbers"),
        ([{}], "numpy.save"),
    ]:
        np.save(path, value)
        with pytest.raises(GraphError, match=cause):
            read_features(path)
    with pytest.raises(GraphError, match="cannot read"):
        read_features(tmp_path / "absent.npy")


def test_features_are_reduced_alike_in_any_units():
    x = np.random.default_rng(0).standard_normal((9, 3)) * [1, 1, 0]
    assert_close(network.reduced(x * [1e-12, 1e9, 1] + [0, 0, 7]), network.reduced(x), 1e-6)
    assert_close(network.reduced(np.ones((200, 150))), np.zeros((200, 128)))


def test_the_auc_is_that_of_scikit_learn():
    scores = np.random.default_rng(0).integers(5, size=30)
    assert_close(
        roc_auc(scores[:10], scores[10:]), roc_auc_score(np.arange(30) < 10, scores), 1e-12
    )


def test_an_edge_in_the_loss_is_not_in_the_aggregation_even_reversed():
    rng = np.random.default_rng(0)
    features, edges = generated(rng, 60)
    graph = Graph.of(features, np.vstack([edges, edges[:, ::-1], [3, 3]]))
    assert_same(graph.edges, edges)
    (_, degrees, messages, pairs), labels = network.batch(graph, rng)
    linked, others = (as_set(pairs[labels[..., 0] == label]) for label in (1, 0))
    assert linked | as_set(messages) == as_set(edges)
    assert not linked & as_set(messages)
    assert not others & as_set(edges)
    assert degrees.sum() == messages.size


@pytest.mark.slow
@only_on("torch")
def test_hidden_edges_get_high_scores_and_never_reach_training(tmp_path, monkeypatch):
    rng, trained_on, batch = np.random.default_rng(0), set(), network.batch
    graph = generated(rng, 300)
    rest, hidden = graph.hide(0.1, rng)
    pairs = np.vstack([hidden, graph.absent_pairs(len(hidden), rng)])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        network, "batch", lambda g, rng: trained_on.update(as_set(g.edges)) or batch(g, rng)
    )
    np.save("x.npy", graph.features)
    np.savetxt("edges.csv", rest.edges, "%d", ",")
    np.savetxt("pairs.csv", pairs, "%d", ",")
    links.main(["--edges=edges.csv", "--features=x.npy", "--pairs=pairs.csv", "--epochs=4"])
    assert roc_auc(*np.split(np.load("out/scores.npy"), 2)) > 0.9
    assert trained_on < as_set(rest.edges)
    assert len(trained_on) == round(0.95 * len(rest.edges))


@pytest.mark.slow
@only_on("torch")
def test_with_no_files_it_compares_two_networks(capsys):
    links.main(["--epochs", "2"])
    found = re.search(r"hyperbolic (\S+), Euclidean (\S+)", capsys.readouterr().out)
    assert min(map(float, found.groups())) > 0.85


def test_a_graph_that_is_too_small_or_too_full_is_refused():
    with pytest.raises(GraphError, match="needs 10"):
        Graph.of(np.ones((3, 1)), PAIRS)
    with pytest.raises(GraphError, match="nearly all"):
        Graph.of(np.ones((6, 1)), np.argwhere(np.ones((6, 6))))
