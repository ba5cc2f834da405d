"""CP and Tucker decompositions by alternating least squares (ALS). They run on the CPU."""
