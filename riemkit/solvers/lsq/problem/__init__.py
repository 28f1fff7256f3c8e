"""A least-squares problem: its unknowns, its residuals and their derivatives."""
