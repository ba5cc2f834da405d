"""Files, frames and arrays: into labelled observations, and back with their gaps filled."""
