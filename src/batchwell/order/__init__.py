"""Works out the batches of an epoch, as pure functions of the seed and the epoch."""
