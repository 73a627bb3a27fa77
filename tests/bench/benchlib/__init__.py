"""Shared benchmark code: servers on loopback, session setup, load generation and measurement."""
