"""The whole task: labels, value transforms, model choice and saving."""
