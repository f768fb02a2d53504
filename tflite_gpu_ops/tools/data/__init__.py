"""Reads pictures, arrays and labels as people have them."""
