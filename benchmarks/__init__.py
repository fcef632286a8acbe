"""Measurements of loadgen itself, beside the real perf_analyzer."""
