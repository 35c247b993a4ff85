"""Values that leave a graph with their dense shape, and are gathered or computed only when they are read."""
