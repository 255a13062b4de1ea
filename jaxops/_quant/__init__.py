"""Quantised arrays and their formats."""
