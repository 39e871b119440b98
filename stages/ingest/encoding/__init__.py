"""`encode`: columns of any type to features, with statistics of the training rows."""
