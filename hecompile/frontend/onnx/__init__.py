"""Reading an ONNX file, walking its nodes, and running it in onnxruntime."""
