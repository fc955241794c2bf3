"""Looking at, checking, timing and rewriting data: the work behind the command line."""
