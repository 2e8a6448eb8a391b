"""The α study of `crosscheck.study`."""
