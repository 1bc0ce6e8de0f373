"""The back end for `torch.compile`. Only PyTorch imports this package, through an entry point."""
