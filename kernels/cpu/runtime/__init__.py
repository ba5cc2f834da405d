"""What every CPU kernel stands on: the compiler, threads, memory and vectors."""
