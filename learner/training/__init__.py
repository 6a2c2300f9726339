"""The interface between a training method and a study: the arena, the objective and their support types."""
