"""What a model takes, and the requests that are built for it."""
