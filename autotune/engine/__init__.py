"""Buffers, threads, and the program of steps that runs a graph."""
