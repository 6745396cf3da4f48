"""A reader for each kind of source. All yield chunks, and `sources` picks among them."""
