"""One problem as `fastdual` sees it and as `exact` does, and the check of its import."""
