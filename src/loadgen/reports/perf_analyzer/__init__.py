"""The outputs that perf_analyzer also has, in its formats: text, CSV and the profile export."""
