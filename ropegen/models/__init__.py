"""From real models to variants, and from variants back into loaded models."""
