"""The formulas of a geometry on NumPy arrays, where TensorFlow and JAX would first compile them."""
