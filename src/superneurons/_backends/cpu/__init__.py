"""Limits the CPU, with or without the native pool."""
