"""The classes that pickles of the first release name. `optimize` itself is in `convert/optimize`."""
