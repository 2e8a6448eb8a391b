"""Writes the nodes of a graph, for either importer."""
