"""Time one Adam step on complex frames beside one on real frames of the same size."""

import argparse

from choices import parse_cases
from contestants import Problem, with_riemkit
from timing import heading, race

from riemkit.manifolds import ComplexStiefel, Stiefel, Unitary

CASES = {
    "Unitary 64x64": (Unitary(), (64, 64)),
    "Unitary 256x256": (Unitary(), (256, 256)),
    "4,096 Unitary 4x4": (Unitary(), (4096, 4, 4)),
    "ComplexStiefel 1024x128": (ComplexStiefel(), (1024, 128)),
}
MOST = 5  # A complex product is four real ones.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30, help="timed steps of each contestant")
    arguments, names = parse_cases(parser, CASES)
    heading()
    for name in names:
        manifold, shape = CASES[name]
        ours = with_riemkit(Problem(manifold, (*shape, 2)), "complex")
        twin = with_riemkit(Problem(Stiefel(), shape), "Stiefel")
        own, real = race(name, max(arguments.rounds, 2), ours, twin)
        print(f"  {own / real:.1f} times the cost" + f", MISSED {MOST}" * (own > MOST * real))


if __name__ == "__main__":
    main()
