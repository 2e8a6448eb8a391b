"""Reads an nn.Module."""
