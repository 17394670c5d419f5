"""Each reader says how one kind of implementation would rotate a model's layers."""
