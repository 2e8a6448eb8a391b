"""The work behind the commands. Results go to standard output, and all else to stderr."""
