"""Holds what every layer may use: errors, sizes, counters, the log, and torch's private names."""
