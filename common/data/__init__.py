"""Prepared data sets: their manifest, their TFRecord files, and the order in which they are read."""
