"""The keys of a model's file: where they are, what they state, and who reads them."""
