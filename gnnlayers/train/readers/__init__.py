"""Finds, fetches and reads the files that data modules are made from."""
