"""Embedding tables in NumPy and Numba. Nothing here imports TensorFlow."""
