"""One module for each kind of source. A format only describes: it gives columns and splits."""
