"""What the commands do: plain arguments in, records out, no printing."""
