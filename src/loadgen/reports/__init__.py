"""A Run in, text out."""
