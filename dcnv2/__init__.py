"""DCNv2 (Wang et al., 2021), as upstream and MLPerf train it on multi-hot Criteo."""
