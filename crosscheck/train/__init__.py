"""`dualcheck train`. Importing this package loads nothing heavy."""
