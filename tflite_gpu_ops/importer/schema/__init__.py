"""Accessors that flatc generates from the FlatBuffer schemas of LiteRT (Apache-2.0). generate.sh remakes them."""
