"""Decides VNN-LIB queries: attack, bound, optimise, and then split the inputs or solve the MILP."""
