"""Prediction on whole images, in torch or ONNX Runtime."""
