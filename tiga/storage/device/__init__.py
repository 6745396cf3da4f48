"""The GPU as one more tier of memory."""
