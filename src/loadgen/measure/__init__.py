"""The concurrency manager: levels, windows, the stabilizer and server statistics."""
