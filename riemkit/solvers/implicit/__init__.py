"""The parts of a `Solver`: its arguments, its compiled run, and the derivatives of a minimum."""
