"""What several formats need, so that none imports another."""
