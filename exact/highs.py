"""The HiGHS settings that the full and the reduced LP share."""

HIGHS_OPTIONS = {
    # The tightest values that HiGHS accepts. Both models are scaled, so they are relative.
    "primal_feasibility_tolerance": 1e-10,
    "dual_feasibility_tolerance": 1e-10,
    "small_matrix_value": 1e-12,
}
