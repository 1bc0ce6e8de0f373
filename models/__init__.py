"""The shipped cost model, and the scripts that rebuild it. See README.md here."""
