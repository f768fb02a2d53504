"""The languages that steps are written in: expressions, operations and graphs."""
