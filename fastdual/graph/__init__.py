"""What a network computes, and the few things that every other folder needs."""
