"""Defines the package's logger, which at the DEBUG level explains each change of mode and each plan."""

import logging

logger = logging.getLogger("superneurons")

PLANS = 5
"""Whole plans are logged at this level. They can have thousands of lines."""
