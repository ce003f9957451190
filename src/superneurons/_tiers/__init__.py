"""Holds evicted bytes off the device."""
