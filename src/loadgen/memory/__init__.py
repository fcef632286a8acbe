"""System and CUDA shared memory."""
