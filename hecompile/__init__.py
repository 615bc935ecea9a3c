"""Compile a trained ONNX model into a program that runs on encrypted inputs."""

from hecompile.errors import Error

__all__ = ["Error"]
