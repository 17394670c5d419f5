"""From the rotation of a layer, in the terms of its file, to a variant's spec."""
