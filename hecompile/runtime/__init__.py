"""What a deployed client or server needs. Imports neither the compiler nor onnx."""
