"""MovieLens ratings, in the editions 100k, 1m, 10m, 20m and latest."""
