"""Times variants beside their peers."""
