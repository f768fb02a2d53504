"""Accessors that flatc generates from the FlatBuffer schemas of LiteRT and of TFLite Support (both Apache-2.0).

generate.sh and generate_metadata.sh remake them.
"""
