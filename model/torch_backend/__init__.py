"""Runs a step with torch's operators, wherever the native kernels do not apply."""
