"""What we know of each model type, in one record for each."""
