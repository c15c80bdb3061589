"""Stored runs: what identifies one, how it is loaded, and its earlier formats."""
