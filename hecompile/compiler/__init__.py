"""From a model and options to a program."""

from hecompile.compiler.pipeline import compile

__all__ = ["compile"]
