"""What runs a model: TensorRT or ONNX Runtime, behind one protocol."""
