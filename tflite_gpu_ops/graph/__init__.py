"""The graph of operations and the passes over it. It knows no file format and no GPU."""
