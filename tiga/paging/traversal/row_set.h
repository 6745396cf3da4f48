/* A set of rows as a bitmap. While it has no more rows than the bitmap has words, they are also
   in a list. So going through a set takes time in proportion to its size, however small. */

typedef struct {
  u64 *bits;
  i64 *list;
  i64 words, count;
} RowSet;

/* A stretch of the list, or else of the bitmap's words. */
typedef struct {
  const RowSet *set;
  i64 at, end;
  u64 word;
} Walk;

INLINE u64 bit_of(i64 row) { return (u64)1 << (row & 63); }
INLINE int has(const u64 *bits, i64 row) {
  return __atomic_load_n(&bits[row >> 6], __ATOMIC_RELAXED) >> (row & 63) & 1;
}

INLINE int is_listed(const RowSet *set) { return set->count <= set->words; }
INLINE i64 length_of(const RowSet *set) { return is_listed(set) ? set->count : set->words; }
INLINE Walk walk_over(const RowSet *set) { return (Walk){set, 0, length_of(set), 0}; }

/* -1 at the end. */
INLINE i64 next_row(Walk *walk) {
  if (is_listed(walk->set)) return walk->at < walk->end ? walk->set->list[walk->at++] : -1;
  while (!walk->word) {
    if (walk->at >= walk->end) return -1;
    walk->word = walk->set->bits[walk->at++];
  }
  i64 row = (walk->at - 1) * 64 + __builtin_ctzll(walk->word);
  walk->word &= walk->word - 1;
  return row;
}

INLINE i64 next_rows(Walk *walk, i64 *rows, i64 most) {
  i64 count = 0;
  while (count < most && (rows[count] = next_row(walk)) >= 0) count++;
  return count;
}

/* Threads that share a set only set its bits. It must then be listed anew. */
INLINE void insert(RowSet *set, i64 row, int is_shared) {
  if (has(set->bits, row)) return;
  if (is_shared) {
    __atomic_fetch_or(&set->bits[row >> 6], bit_of(row), __ATOMIC_RELAXED);
    return;
  }
  set->bits[row >> 6] |= bit_of(row);
  if (set->count < set->words) set->list[set->count] = row;
  set->count++;
}

static void list_anew(RowSet *set) {
  i64 count = 0;
  for (i64 at = 0; at < set->words; at++) count += __builtin_popcountll(set->bits[at]);
  set->count = count;
  if (!is_listed(set)) return;
  for (i64 at = 0, *list = set->list; at < set->words; at++)
    for (u64 word = set->bits[at]; word; word &= word - 1)
      *list++ = at * 64 + __builtin_ctzll(word);
}

static void set_bits_anew(RowSet *set) {
  __builtin_memset(set->bits, 0, set->words * sizeof(u64));
  for (i64 i = 0; i < set->count; i++) set->bits[set->list[i] >> 6] |= bit_of(set->list[i]);
}

/* Fills `rows` with that many of the set's, evenly spread over it. */
static void sample(const RowSet *set, i64 *rows, i64 count) {
  for (i64 i = 0, at = 0, before = 0; i < count; i++) {
    i64 rank = count == set->count ? i : i * set->count / count;
    if (is_listed(set)) {
      rows[i] = set->list[rank];
      continue;
    }
    while (before + __builtin_popcountll(set->bits[at]) <= rank)
      before += __builtin_popcountll(set->bits[at++]);
    u64 word = set->bits[at];
    for (i64 skipped = before; skipped < rank; skipped++) word &= word - 1;
    rows[i] = at * 64 + __builtin_ctzll(word);
  }
}
