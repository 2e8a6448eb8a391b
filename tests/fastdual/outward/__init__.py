"""Random tiny networks, and an oracle that judges their bounds with no tolerance."""
