"""The CPU, with or without the native pool."""
