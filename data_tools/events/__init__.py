"""Data sets in which users act on items over time: what MovieLens and Amazon share."""
