"""Means and tables of distances in NumPy, for eager calls on a CPU that nothing differentiates.

The formulas on `ops` carry what derivatives and compilers need, and an eager call pays for each of
their hundreds of operations. Those here compute the value alone, in float64. They serve only
ordinary data, and leave all else, every refusal included, to the general route.
"""
