"""The version of steadydet."""

__version__ = "0.1.0"
