"""What false loop closures do to the pose graph example, on a folder of g2o files.

The error is the root mean square distance from the solution of the clean graph, after the best
rigid alignment, as a share of that solution's radius. Each line gives the worst of several draws,
and the number of draws that warn of an ambiguous map.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from poses.chordal import chordal_start
from poses.consensus import map_distance
from poses.g2o import read_g2o
from poses.generated import FALSE_KINDS, with_false_closures
from poses.robust import robust_start
from poses.solve import solution, solve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="a folder of .g2o files")
    add("--share", type=float, default=0.1, help="of the closures, how many are false (0.1)")
    add("--loss", default="cauchy", help="the robust loss (cauchy)")
    add("--draws", type=int, default=3, help="of false closures, for each graph and kind (3)")
    arguments = parser.parse_args()
    keras.config.set_x64_mode("explicit_x64")
    print(f"{'':32}{'false':>8}{'kept':>8}{'true lost':>11}{'error':>9}{'warned':>8}")
    for path in sorted(arguments.folder.glob("*.g2o")):
        graph = read_g2o(path)
        clean = solution(solve(graph, chordal_start(graph)))
        for kind in FALSE_KINDS:
            rows, warned = [], 0
            for seed in range(arguments.draws):
                spoilt = with_false_closures(graph, arguments.share, seed, kind)
                start = robust_start(spoilt)
                kept = spoilt.with_edges(start.is_kept)
                found = solution(solve(kept, start.poses, arguments.loss, start.scale))
                true, false = np.split(start.is_kept, [len(graph.edges)])
                error = map_distance(found[:, :-1, -1], clean[:, :-1, -1])
                rows.append([len(false), false.sum(), (~true).sum(), error])
                warned += start.rival is not None
            added, remain, lost, worst = np.max(rows, axis=0)
            counts = f"{added:8.0f}{remain:8.0f}{lost:11.0f}"
            print(f"{path.stem:20}{kind:12}{counts}{worst:9.2%}{warned:8}", flush=True)


if __name__ == "__main__":
    main()
