"""Criteo with a bag of ids in each field, as in MLPerf's DLRM-DCNv2 benchmark."""
