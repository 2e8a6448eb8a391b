"""A verdict or a radius for each example, by the cheapest stage that can give one."""
