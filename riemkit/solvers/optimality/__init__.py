"""The tests that a point at which a descent has ended is a minimum."""
