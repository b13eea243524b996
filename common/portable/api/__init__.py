"""The mx_rec and npu_bridge names, built on the engine."""
