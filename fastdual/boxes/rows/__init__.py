"""The backward rows that give the dual's own boxes, where most of the time goes."""
