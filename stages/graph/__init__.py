"""What stages share: the stored graph, external sorting, BCSR tiles, and the devices that compute on them."""
