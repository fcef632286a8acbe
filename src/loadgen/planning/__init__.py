"""From the flags of a command line, a profile or `loadgen.run` to a Plan."""
