"""Runs ops in other ways, which take less memory."""
