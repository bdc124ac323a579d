"""What an author calls inside a kernel. Each call adds nodes to the program being traced."""
