"""The five checks of `crosscheck.check`."""
