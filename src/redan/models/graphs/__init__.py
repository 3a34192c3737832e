"""What ONNX, PyTorch and Keras share: following a graph to a lowered form, and reading its output."""
