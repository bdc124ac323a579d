"""A vocabulary's linear layer and its cross-entropy, without ever holding all the logits."""
