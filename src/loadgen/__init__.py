"""A load generator for Triton and other KServe v2 servers.

The command line is the public interface. Modules below this one are internal and may change.
"""

__version__ = "0.1.0"
