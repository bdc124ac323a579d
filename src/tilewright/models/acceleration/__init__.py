"""`accelerate`: our ops inside one Hugging Face model."""
