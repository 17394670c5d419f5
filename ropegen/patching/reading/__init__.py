"""Works out what a model's own code computes."""
