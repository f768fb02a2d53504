"""Conversions between files and torch modules."""
