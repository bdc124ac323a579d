"""A transformer's gated MLP, and its activation alone."""
