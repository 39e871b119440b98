"""What to compute: ops over named activations, grouped into scans."""
