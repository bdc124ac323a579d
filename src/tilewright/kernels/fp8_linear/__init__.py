"""A linear layer whose three products are all in fp8."""
