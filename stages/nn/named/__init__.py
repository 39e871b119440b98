"""The named models, with hand-written backward passes. They compute what PyG's do, under the same state keys."""
