"""The ways to run an op that reads along edges: slab, fused and regather."""
