"""ONNX models, run in ONNX Runtime."""
