"""One page about a store. Stages say what to show, in the terms of `stage.report_content`, and the rest draws it."""
