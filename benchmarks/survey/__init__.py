"""Everyday uses that no benchmark row covers, each beside the plain way of doing the same."""
