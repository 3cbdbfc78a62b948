"""Running a graph or an agent in every way that the world allows."""
