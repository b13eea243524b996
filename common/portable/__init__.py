"""The mxRec API on stock TensorFlow, for any CPU."""
