"""Read and write pose graphs in the text format of g2o."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from poses.graph import Floats, PoseGraph, PoseGraphError, to_matrices, to_rows


class Layout(NamedTuple):
    """The records of one dimension: their names, and the sizes of a pose and an information."""

    vertex: str
    edge: str
    pose_size: int
    freedoms: int


LAYOUTS = {
    2: Layout("VERTEX_SE2", "EDGE_SE2", 3, 3),
    3: Layout("VERTEX_SE3:QUAT", "EDGE_SE3:QUAT", 7, 6),
}
DIMS = {name: dim for dim, layout in LAYOUTS.items() for name in (layout.vertex, layout.edge)}
ID = re.compile(r"([0-9]{1,20})(\.0*)?")
LARGEST = 1e50  # The cost and its derivatives must not overflow.
QUATERNION_SLACK = 0.1


class Record(NamedTuple):
    line: int
    name: str
    ids: list[int]
    numbers: list[float]


def read_g2o(path: Path) -> PoseGraph:
    """The graph in a file. An error names the file and the line."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            lines = enumerate((text.partition("#")[0].split() for text in file), 1)
            return _graph([_record(line, words) for line, words in lines if words])
    except OSError as error:
        raise PoseGraphError(f"{path}: {error.strerror}") from None
    except PoseGraphError as error:
        raise PoseGraphError(f"{path}: {error}") from None


def write_g2o(path: Path, graph: PoseGraph, poses: Floats) -> None:
    """Write the graph with `poses` for its vertices. Edges and unmoved vertices are as read."""
    layout = LAYOUTS[graph.dim]
    is_unmoved = graph.has_vertex & (poses == graph.given).all(axis=(1, 2))
    vertices = np.where(is_unmoved[:, None], graph.vertices, to_rows(poses))
    upper = graph.information[:, *np.triu_indices(layout.freedoms)]
    edges = np.column_stack([graph.measurements, upper])
    fixed = graph.ids[graph.is_fixed, None]
    with path.open("w", encoding="ascii") as file:
        file.writelines(_lines(layout.vertex, graph.ids[:, None].tolist(), vertices.tolist()))
        file.writelines(_lines(layout.edge, graph.ids[graph.edges].tolist(), edges.tolist()))
        # In the plane, GTSAM silently drops every edge that follows a comment or a FIX of one id.
        file.writelines(_lines("FIX", fixed.tolist(), [[]] * len(fixed)))


def _lines(name: str, ids: list[list[int]], numbers: list[list[float]]) -> Iterable[str]:
    return (f"{name} {' '.join(map(repr, a + b))}\n" for a, b in zip(ids, numbers, strict=True))


def _error(line: int, problem: str) -> PoseGraphError:
    return PoseGraphError(f"line {line}: {problem}")


def _record(line: int, words: list[str]) -> Record:
    name, *fields = words
    if name == "FIX":
        if not fields:
            raise _error(line, "FIX needs at least one id")
        return Record(line, name, [_id(line, field) for field in fields], [])
    if name not in DIMS:
        known = ", ".join([*DIMS, "FIX"])
        raise _error(line, f"unknown record {name[:30]!r}; expected UTF-8 text with {known}")
    layout = LAYOUTS[DIMS[name]]
    ids, triangle = (1, 0) if name == layout.vertex else (2, math.comb(layout.freedoms + 1, 2))
    if len(fields) != (expected := ids + layout.pose_size + triangle):
        raise _error(line, f"{name} takes {expected} values, but the line has {len(fields)}")
    numbers = [_number(line, field) for field in fields[ids:]]
    if DIMS[name] == 3 and abs((length := math.hypot(*numbers[3:7])) - 1) > QUATERNION_SLACK:
        raise _error(line, f"the quaternion has length {length:.3g}, which is far from 1")
    return Record(line, name, [_id(line, field) for field in fields[:ids]], numbers)


def _id(line: int, field: str) -> int:
    if not (found := ID.fullmatch(field)) or int(found[1]) >= 2**64:
        raise _error(line, f"the id {field[:30]!r} is not a whole number from 0 to 2^64 - 1")
    return int(found[1])


def _number(line: int, field: str) -> float:
    try:
        value = float(field)
    except ValueError:
        raise _error(line, f"{field[:30]!r} is not a number") from None
    if not abs(value) < LARGEST:
        raise _error(line, f"{field[:30]!r} is not a finite number below {LARGEST:g}")
    return value


def _graph(records: list[Record]) -> PoseGraph:
    fixes = [record for record in records if record.name == "FIX"]
    records = [record for record in records if record.name != "FIX"]
    layout = _layout(records)
    ids = sorted({id_ for record in records for id_ in record.ids})
    index = {id_: i for i, id_ in enumerate(ids)}

    vertices = np.full((len(ids), layout.pose_size), np.nan)
    for id_, vertex in _vertices(r for r in records if r.name == layout.vertex).items():
        vertices[index[id_]] = vertex.numbers

    fix_lines = np.zeros(len(ids), int)
    for line, id_ in [(fix.line, id_) for fix in fixes for id_ in fix.ids]:
        if id_ not in index:
            raise _error(line, f"FIX names {id_}, which no vertex and no edge has")
        fix_lines[index[id_]] = line

    edges = [record for record in records if record.name == layout.edge]
    ends = np.array([index[id_] for edge in edges for id_ in edge.ids], np.intp).reshape(-1, 2)
    graph = PoseGraph(
        np.array(ids, np.uint64), vertices, fix_lines > 0, ends, *_measurements(edges, layout)
    )
    _check_weights(graph, [edge.line for edge in edges])
    _check_fixed(graph, fix_lines.tolist())
    return graph


def _layout(records: list[Record]) -> Layout:
    if not records:
        raise _error(1, "the file has no vertex and no edge")
    first = records[0]
    for record in records:
        if DIMS[record.name] != DIMS[first.name]:
            mix = f"{record.name} mixes 2D and 3D: line {first.line} has {first.name}"
            raise _error(record.line, mix)
    return LAYOUTS[DIMS[first.name]]


def _vertices(records: Iterable[Record]) -> dict[int, Record]:
    """The first record of each id. A later one must give the same pose."""
    firsts: dict[int, Record] = {}
    for record in records:
        first = firsts.setdefault(record.ids[0], record)
        if first.numbers != record.numbers:
            one, other = to_matrices(np.array([first.numbers, record.numbers]))
            if not np.allclose(one, other, rtol=0, atol=1e-9):
                problem = f"vertex {record.ids[0]} has another pose on line {first.line}"
                raise _error(record.line, problem)
    return firsts


def _measurements(edges: list[Record], layout: Layout) -> tuple[Floats, Floats]:
    """The measured poses, and the information matrices, of which a file has the upper triangle."""
    rows, columns = np.triu_indices(layout.freedoms)
    numbers = np.reshape([edge.numbers for edge in edges], (-1, layout.pose_size + len(rows)))
    information = np.empty((len(edges), layout.freedoms, layout.freedoms))
    information[:, rows, columns] = information[:, columns, rows] = numbers[:, layout.pose_size :]
    return numbers[:, : layout.pose_size], information


def _check_weights(graph: PoseGraph, lines: Sequence[int]) -> None:
    for edge, column in np.argwhere(graph.weights == 0):
        block = "translation" if column == graph.dim else "rotation"
        raise _error(lines[edge], f"the information's {block} block is not positive definite")


def _check_fixed(graph: PoseGraph, lines: Sequence[int]) -> None:
    """A fixed pose with no vertex is put at the origin, which only one of a piece may be."""
    shares_piece = np.bincount(graph.pieces, graph.is_fixed)[graph.pieces] > 1
    for pose in np.flatnonzero(graph.is_fixed & ~graph.has_vertex & shares_piece):
        problem = f"FIX names {graph.ids[pose]} beside other poses, but it has no vertex to keep"
        raise _error(lines[pose], problem)
