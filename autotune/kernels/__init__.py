"""Code generators: one register tile, the convolution algorithms, and the other compiled operators."""
