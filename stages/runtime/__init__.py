"""What runs a program's sweeps on a device."""
