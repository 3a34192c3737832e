"""Symbolic execution of computation graphs, shared by the adapters for ONNX, PyTorch and Keras.

An adapter runs its graph once with a `SymbolicTensor` in place of the input. `operations` implements each
operator on such tensors, and `interpretation` turns the final one into a lowered form.
"""
