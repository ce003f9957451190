"""Holds the two implementations of the core, and builds the native one."""
