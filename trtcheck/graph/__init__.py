"""What an ONNX graph says about its inputs and outputs, and rewrites of it. Nothing here runs a model."""
