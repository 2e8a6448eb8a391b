"""Ways to force a path to the boxes that small networks would not take."""

import math
from unittest import mock

from fastdual.boxes.forward import choice


def always_forward(most_rest=math.inf):
    return mock.patch.multiple(
        choice, LEAST_SAVING=0, BLOCK_COST=0, _backward_share=lambda like: 1e12, MOST_REST=most_rest
    )
