"""Export of a policy to ONNX, and validation of the file for Unity."""
