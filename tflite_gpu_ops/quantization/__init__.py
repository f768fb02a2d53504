"""How scales become integer arithmetic. Everything here runs on the host, in numpy, at load."""
