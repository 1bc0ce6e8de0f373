"""Single ONNX nodes, evaluated with NumPy."""
