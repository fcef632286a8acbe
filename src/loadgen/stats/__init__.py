"""Numbers in, numbers out: histograms, intervals, warm-up, drift and stabilizers. No I/O, and no clock."""
