"""New graphs from old ones, by streaming their edges. Ids, fields and categories go along."""
