"""Writes code from a checked model."""
