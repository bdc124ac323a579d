"""A mixture of experts, and its router."""
