"""Turn modules and ONNX files into graphs."""
