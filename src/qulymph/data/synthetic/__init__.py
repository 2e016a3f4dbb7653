"""Generated lymph node slides for the demo and the tests. They contain no real tissue."""
