"""Oracles, model generators and the stand-ins for a GPU."""
