"""Watches a running program, and evicts and restores what autograd saves."""
