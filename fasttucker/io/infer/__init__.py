"""All guessing: the header, what each column holds, the key, the axes and the sentinels."""
