"""Layers on the ball, the hyperboloid and `Stereographic`.

Sizes count dimensions of space, so on the hyperboloid a point has one more coordinate, its time.
"""
