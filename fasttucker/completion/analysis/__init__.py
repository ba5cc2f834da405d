"""What the data is: its order, variables, cycles, gaps, suspects and transforms."""
