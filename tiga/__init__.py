"""Message passing on graphs larger than memory."""
