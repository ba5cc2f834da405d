"""Each form of input: how it becomes observations, and how it takes filled values back."""
