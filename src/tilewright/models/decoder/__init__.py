"""`Decoder`: generating with a Hugging Face model, one kernel for each token."""
