"""The implementations of the commands: the only package that wires the others together."""
