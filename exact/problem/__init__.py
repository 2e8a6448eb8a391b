"""The data of a relaxed problem: a network, a region, boxes and planes. It needs no solver."""
