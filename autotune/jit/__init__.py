"""Vectors and loops as Python, compiled by LLVM."""
