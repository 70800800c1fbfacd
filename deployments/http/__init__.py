"""Routes, request fields and reply shapes."""
