"""A Triton inside this process, through its C API."""
