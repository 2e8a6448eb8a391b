"""Reads data sets."""
