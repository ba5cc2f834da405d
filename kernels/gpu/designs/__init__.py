"""The Tucker score's designs. `tucker.design_for` says which sizes each one serves."""
