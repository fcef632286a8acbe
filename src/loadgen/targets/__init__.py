"""The ways to reach a model: control calls for the parent, senders for the workers."""
