"""One pipeline behind every verdict: a `goal` passes through the stages of a `search`."""
