"""Holds the devices that a budget can apply to."""
