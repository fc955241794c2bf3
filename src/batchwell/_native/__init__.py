"""The ground that kernels stand on: the compiler, C functions, memory and the random generator."""
