"""What only ONNX models have: schemas, typed function calls, and rewrites."""
