"""From an ONNX model to a graph of fused, channels-last operations."""
