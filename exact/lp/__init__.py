"""The relaxed LP, its dual and its KKT system, and the bounds that they prove."""
