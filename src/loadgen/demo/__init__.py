"""Fetches and starts a real Triton, with a few small models."""
