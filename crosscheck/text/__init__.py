"""Text classifiers: training against word substitutions, and a verdict for each sentence."""
