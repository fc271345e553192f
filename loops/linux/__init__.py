"""Boxes and images share these parts of Linux. They use the standard library alone, for the sake of small processes."""
