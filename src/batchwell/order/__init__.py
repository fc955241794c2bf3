"""Pure functions of the seed and the epoch: orders, samplers, block shuffle and sharding."""
