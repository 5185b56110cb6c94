"""Records, events and views: the data that the other packages exchange."""
