"""Products of 16-bit activations with weights of four or eight bits."""
