"""One page about a store. Stages say what to show, in the terms of `content`, and the rest draws it."""
