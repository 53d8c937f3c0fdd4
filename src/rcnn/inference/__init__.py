"""Running a finished detector: as an ONNX graph, and on videos."""
