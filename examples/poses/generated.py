"""Made-up pose graphs, each with the true poses that its noisy edges measure."""

import dataclasses
import itertools
import math

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from poses.graph import Floats, Indices, PoseGraph, join, to_matrices, to_rows

BLOCK = 4  # The steps from one crossing to the next.
HEADINGS = [1, 1j, -1, -1j]
FALSE_KINDS = {"random": 1, "same-place": 1, "grouped": 10}  # The closures in a group.


def manhattan(size: int, seed: int = 0) -> tuple[PoseGraph, Floats]:
    """A random drive through square blocks. A pose sees the last two that stood in its place."""
    rng = np.random.default_rng(seed)
    side = BLOCK * max(2, round(math.sqrt(size / BLOCK) / 2))
    place, heading = 0j, 1 + 0j
    visits: dict[complex, list[int]] = {}
    rows, closures = [], []
    for pose in range(size):
        if pose % BLOCK == 0:
            ends = {way: place + BLOCK * way for way in HEADINGS if way != -heading}
            ways = [w for w, end in ends.items() if 0 <= end.real <= side and 0 <= end.imag <= side]
            # Streets that have been driven less are likelier, so that the drive covers the town.
            odds = np.array([0.3 ** len(visits.get(place + way, [])) for way in ways])
            heading = ways[rng.choice(len(ways), p=odds / odds.sum())]
        closures += [(earlier, pose) for earlier in visits.setdefault(place, [])[-2:]]
        visits[place].append(pose)
        rows.append([place.real, place.imag, np.angle(heading)])
        place += heading
    truth = to_matrices(np.array(rows))
    return _measure(truth, np.array(closures, np.intp).reshape(-1, 2), 0.05, 0.02, rng), truth


def grid(side: int, seed: int = 0) -> tuple[PoseGraph, Floats]:
    """A sweep through a cubic lattice, turning at random. A pose sees its six neighbours."""
    rng = np.random.default_rng(seed)
    row, x = np.divmod(np.arange(side**3), side)
    z, y = np.divmod(row, side)
    x, y = np.where(row % 2, side - 1 - x, x), np.where(z % 2, side - 1 - y, y)
    positions = np.column_stack([x, y, z]).astype(float)
    pairs = KDTree(positions).query_pairs(1.1, output_type="ndarray")
    truth = join(Rotation(rng.standard_normal((side**3, 4))).as_matrix(), positions)
    closures = np.unique(pairs[pairs[:, 1] - pairs[:, 0] > 1], axis=0)
    return _measure(truth, closures, 0.1, 0.1, rng), truth


def torus(size: int, seed: int = 0) -> tuple[PoseGraph, Floats]:
    """A coil that is bent into a ring. A pose sees its neighbour on the next winding."""
    windings = round(math.sqrt(2 * size))
    per_winding = size // windings
    poses = np.arange(size)
    angles = 2 * np.pi * np.column_stack([poses / size, poses * (size // per_winding) / size])
    turns = Rotation.from_euler("ZY", angles)
    tube = per_winding / (2 * np.pi)  # Its radius, which makes a step about 1 long.
    ring = np.column_stack([np.cos(angles[:, 0]), np.sin(angles[:, 0]), np.zeros(size)])
    truth = join(turns.as_matrix(), 2.5 * tube * ring + turns.apply([0, 0, tube]))
    closures = np.column_stack([poses, (poses + per_winding) % size])
    return _measure(truth, closures, 0.05, 0.02, np.random.default_rng(seed)), truth


def with_few_closures(graph: PoseGraph, count: int, seed: int = 0) -> PoseGraph:
    """The graph with its odometry, and only `count` of its closures, chosen at random."""
    is_step = np.abs(graph.edges[:, 1] - graph.edges[:, 0]) == 1
    chosen = np.random.default_rng(seed).choice(np.flatnonzero(~is_step), count, replace=False)
    return graph.with_edges(np.r_[np.flatnonzero(is_step), chosen])


def with_false_closures(
    graph: PoseGraph, share: float, seed: int = 0, kind: str = "random"
) -> PoseGraph:
    """The graph with false loop closures after its edges, which are `share` of all its closures.

    Each joins two random poses, with the information of a true closure. The kinds are:

    - `random`: a random rotation, and a step as long as a true closure's.
    - `same-place`: nearly the identity, as from a place recogniser that is mistaken.
    - `grouped`: as `same-place`, but the next poses at both ends repeat the claim, up to ten times.
    """
    rng, size, d = np.random.default_rng(seed), len(graph.ids), graph.dim
    true = np.flatnonzero(np.abs(graph.edges[:, 1] - graph.edges[:, 0]) > 1)
    count = round(len(true) * share / (1 - share))
    group, place = np.divmod(np.arange(count), FALSE_KINDS[kind])
    starts = size - place.max(initial=0)
    first = rng.integers(starts, size=count)
    ends = np.column_stack([first, (first + rng.integers(2, starts - 1, count)) % starts])
    copied = rng.choice(true, count)
    if kind == "random":
        shifts, turns = graph.measurements[copied, :d], rng.uniform(-np.pi, np.pi, (count, 1))
        if d == 3:
            turns = Rotation(rng.standard_normal((count, 4))).as_quat()
    else:
        shifts, turns = (
            rng.normal(0, 0.3, (count, d)),
            rng.normal(0, 0.17, (count, math.comb(d, 2))),
        )
        if d == 3:
            turns = Rotation.from_rotvec(turns).as_quat()
    ends, copied = ends[group] + place[:, None], copied[group]
    claims = np.column_stack([shifts, turns])[group]
    return dataclasses.replace(
        graph,
        edges=np.concatenate([graph.edges, ends]),
        measurements=np.concatenate([graph.measurements, claims]),
        information=np.concatenate([graph.information, graph.information[copied]]),
    )


def _measure(
    truth: Floats, closures: Indices, shift: float, turn: float, rng: np.random.Generator
) -> PoseGraph:
    """Odometry and closures, with these deviations on each axis. The vertices follow odometry."""
    size, d = len(truth), truth.shape[-1] - 1
    edges = np.concatenate([np.arange(size - 1)[:, None] + [0, 1], closures])
    deviations = np.array([shift] * d + [turn] * math.comb(d, 2))
    noise = deviations * rng.standard_normal((len(edges), len(deviations)))
    if d == 3:
        noise = np.column_stack([noise[:, :3], Rotation.from_rotvec(noise[:, 3:]).as_quat()])
    measured = np.linalg.solve(truth[edges[:, 0]], truth[edges[:, 1]]) @ to_matrices(noise)
    reckoned = np.array([*itertools.accumulate([truth[0], *measured[: size - 1]], np.matmul)])
    return PoseGraph(
        ids=np.arange(size, dtype=np.uint64),
        vertices=to_rows(reckoned),
        is_fixed=np.zeros(size, bool),
        edges=edges,
        measurements=to_rows(measured),
        information=np.tile(np.diag(deviations**-2), (len(edges), 1, 1)).round(),
    )
