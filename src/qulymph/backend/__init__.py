"""The process that serves the QuPath plugin's requests."""
