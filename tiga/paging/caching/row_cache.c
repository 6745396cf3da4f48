/* A cache of lines, which are runs of rows of one length, for any number of threads and no locks.

   The thread that misses a line reads it into its own buffer, and then offers it to the cache. It
   takes the slot under the clock's hand if it has been used more than the line there, which
   otherwise ages. So rows that are used once, as in a sweep, push out nothing that is in use.

   A table of hints, indexed by a line's low bits, has its slot and its uses. A hint may be stale,
   so a reader pins the slot and then looks which line it has. Of two lines that share a hint, each
   use of the one outside costs the one inside a use, and they swap at zero.

   If there is a slot for every line, each has its own for good, with neither hints nor pins. */

#define _GNU_SOURCE
#include "tiga/paging/caching/cursor.h"
#include "tiga/paging/caching/reader.h"

#define SLOT_SHIFT 4 /* a hint has the uses in the bits below the slot */
#define USES(hint) ((hint) & ((1u << SLOT_SHIFT) - 1))
#define BEING_WRITTEN (INT64_MIN / 2) /* added to a slot's pins */
#define STEPS_DRAWN 8
#define AHEAD 8                       /* rows between a prefetch and its use */

/* How long uses are remembered: a line loses one in every `patience` turns of the hand. */
typedef struct {
  uint32_t most_uses, patience;
} Policy;

static const Policy RECENT = {3, 1}; /* for cursors: a frontier moves on, and never comes back */
static const Policy FREQUENT = {15, 4}; /* for `take`: a row that is popular stays so */

typedef struct {
  int64_t tag; /* the line plus one */
  int64_t pins;
} Slot;

/* The same as `_Cache` in lines.py. */
typedef struct {
  int64_t rows, row_bytes, shift; /* a line has 1 << shift rows */
  int64_t lines, slot_count, hint_mask;
  Slot *slots;
  uint32_t *hints;
  char *data;
  char apart[64]; /* threads write what follows */
  int64_t steps;  /* of the hand */
  int64_t filled; /* slots, if every line has one */
} Cache;

/* One thread's use of a cache. */
typedef struct {
  Cursor cursor;
  Reader reader;
  Cache *cache;
  Slot *pinned;
  int64_t step, end_step; /* those of the hand that this thread has drawn and not yet used */
  int64_t stride; /* of the last miss, which doubles while misses follow one another */
} Visitor;

static int has_all_slots(const Cache *cache) { return cache->slot_count == cache->lines; }

static int64_t line_start(const Cache *cache, int64_t line) {
  return MIN(line << cache->shift, cache->rows) * cache->row_bytes;
}

static int is_whole(Cache *cache) {
  return has_all_slots(cache) && __atomic_load_n(&cache->filled, __ATOMIC_ACQUIRE) == cache->lines;
}

static int has_line(Slot *slot, int64_t line) {
  return __atomic_load_n(&slot->tag, __ATOMIC_ACQUIRE) == line + 1;
}

static char *slot_data(const Cache *cache, int64_t slot) {
  return cache->data + (slot << cache->shift) * cache->row_bytes;
}

static uint32_t *hint_of(const Cache *cache, int64_t line) {
  return &cache->hints[line & cache->hint_mask];
}

/* If another thread has changed the hint meanwhile, a use is lost and nothing else. */
static void revise(uint32_t *hint, uint32_t seen, uint32_t value) {
  __atomic_compare_exchange_n(hint, &seen, value, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

/* Whether a line's hint is in use for another line that shares it. */
static int is_a_rivals(const Cache *cache, uint32_t hint, int64_t line) {
  int64_t other = LOAD(cache->slots[hint >> SLOT_SHIFT].tag) - 1;
  return other >= 0 && other != line && !((other ^ line) & cache->hint_mask);
}

static void unpin(Visitor *visitor) {
  if (visitor->pinned) __atomic_fetch_sub(&visitor->pinned->pins, 1, __ATOMIC_RELEASE);
  visitor->pinned = 0;
}

/* Counts a use of the line. Returns its bytes, which stay until `unpin`, or null for a miss. */
static const char *look_up(Visitor *visitor, int64_t line, Policy policy) {
  Cache *cache = visitor->cache;
  if (has_all_slots(cache)) return has_line(&cache->slots[line], line) ? slot_data(cache, line) : 0;
  if (!cache->slot_count) return 0;
  uint32_t *hint = hint_of(cache, line), seen = LOAD(*hint);
  if (!is_a_rivals(cache, seen, line)) {
    if (USES(seen) < policy.most_uses) revise(hint, seen, seen + 1);
  } else if (USES(seen)) {
    revise(hint, seen, seen - 1);
  }
  Slot *slot = &cache->slots[seen >> SLOT_SHIFT];
  if (!has_line(slot, line)) return 0;
  visitor->pinned = slot;
  if (__atomic_fetch_add(&slot->pins, 1, __ATOMIC_ACQUIRE) >= 0 && has_line(slot, line))
    return slot_data(cache, seen >> SLOT_SHIFT);
  unpin(visitor);
  return 0;
}

/* Returns whether it wrote the line, which it cannot do to a slot that is in use. */
static int write_slot(Cache *cache, int64_t at, int64_t line, const char *bytes) {
  Slot *slot = &cache->slots[at];
  int64_t unused = 0;
  if (!__atomic_compare_exchange_n(&slot->pins, &unused, BEING_WRITTEN, 0, __ATOMIC_ACQUIRE,
                                   __ATOMIC_RELAXED))
    return 0;
  int is_new = !has_line(slot, line);
  int64_t size = line_start(cache, line + 1) - line_start(cache, line);
  if (is_new) memcpy(slot_data(cache, at), bytes, size);
  __atomic_store_n(&slot->tag, line + 1, __ATOMIC_RELEASE);
  __atomic_fetch_sub(&slot->pins, BEING_WRITTEN, __ATOMIC_RELEASE);
  return is_new;
}

/* Whether a slot's line gives way to one with that many uses. If not, it may lose one. */
static int gives_way(Cache *cache, int64_t at, uint32_t uses, int ages) {
  int64_t tag = LOAD(cache->slots[at].tag);
  if (!tag) return 1;
  uint32_t *hint = hint_of(cache, tag - 1), seen = LOAD(*hint);
  if (seen >> SLOT_SHIFT != at || USES(seen) < uses || !USES(seen)) return 1;
  if (ages) revise(hint, seen, seen - 1);
  return 0;
}

/* Threads draw several steps at once, since they would fight over the counter. */
static int64_t next_step(Visitor *visitor) {
  Cache *cache = visitor->cache;
  if (visitor->step == visitor->end_step) {
    visitor->step = __atomic_fetch_add(&cache->steps, STEPS_DRAWN, __ATOMIC_RELAXED);
    visitor->end_step = visitor->step + STEPS_DRAWN;
    for (int64_t step = visitor->step; step < visitor->end_step; step++) {
      int64_t tag = LOAD(cache->slots[step % cache->slot_count].tag);
      if (tag) __builtin_prefetch(hint_of(cache, tag - 1), 1);
    }
  }
  return visitor->step++;
}

static void offer(Visitor *visitor, int64_t line, const char *bytes, Policy policy) {
  Cache *cache = visitor->cache;
  if (has_all_slots(cache) || !cache->slot_count) return;
  uint32_t *hint = hint_of(cache, line), seen = LOAD(*hint), uses = USES(seen);
  if (is_a_rivals(cache, seen, line)) {
    if (!uses) write_slot(cache, seen >> SLOT_SHIFT, line, bytes);
    return;
  }
  int64_t step = next_step(visitor), turn = step / cache->slot_count, at = step % cache->slot_count;
  if (gives_way(cache, at, uses, turn % policy.patience == 0) && write_slot(cache, at, line, bytes))
    STORE(*hint, at << SLOT_SHIFT | uses);
}

/* For a cache with all slots. */
static void fill(Cache *cache, int64_t line, const char *bytes) {
  if (write_slot(cache, line, line, bytes)) __atomic_fetch_add(&cache->filled, 1, __ATOMIC_RELEASE);
}

/* Where a line begins, as the reader counts. */
static int64_t position(const Visitor *visitor, int64_t line) {
  return visitor->reader.source->first + line_start(visitor->cache, line);
}

static const char *in_buffer(const Visitor *visitor, int64_t line) {
  return visitor->reader.buffer + (position(visitor, line) - visitor->reader.begin);
}

static int buffer_has(const Visitor *visitor, int64_t line) {
  return line >= 0 && line < visitor->cache->lines &&
         holds(&visitor->reader, position(visitor, line), position(visitor, line + 1));
}

/* Makes the buffer hold lines `first` to `last`. A cache with all slots keeps all it holds. */
static int fetch_lines(Visitor *visitor, int64_t first, int64_t last, int may_wait) {
  int64_t begin = position(visitor, first), end = position(visitor, last + 1);
  if (holds(&visitor->reader, begin, end)) return 1;
  if (!fetch(&visitor->reader, begin, end, may_wait)) return 0;
  if (has_all_slots(visitor->cache)) {
    while (buffer_has(visitor, first - 1)) first--;
    for (; buffer_has(visitor, first); first++)
      fill(visitor->cache, first, in_buffer(visitor, first));
  }
  return 1;
}

/* The last line that one read may take with `line`. */
static int64_t last_in_window(const Visitor *visitor, int64_t line) {
  const Cache *cache = visitor->cache;
  int64_t window = visitor->reader.source->window;
  int64_t rest = window - 1 - position(visitor, line) % window;
  return MIN(line + rest / (cache->row_bytes << cache->shift), cache->lines - 1);
}

/* Cursors. */

static const char *read_missed(Visitor *visitor, int64_t line) {
  if (!buffer_has(visitor, line)) {
    int64_t most = last_in_window(visitor, line) + 1 - line;
    visitor->stride = buffer_has(visitor, line - 1) ? MIN(2 * visitor->stride, 1 << 20) : 1;
    if (!fetch_lines(visitor, line, line + MIN(visitor->stride, most) - 1, 1)) return 0;
  }
  offer(visitor, line, in_buffer(visitor, line), RECENT);
  return in_buffer(visitor, line);
}

static int show(Cursor *cursor, const char *data, int64_t begin, int64_t end) {
  cursor->data = data, cursor->begin = begin, cursor->end = end;
  return 1;
}

static int move(Cursor *cursor, int64_t row) {
  Visitor *visitor = (Visitor *)cursor;
  Cache *cache = visitor->cache;
  if (row < 0 || row >= cache->rows) return 0;
  if (is_whole(cache)) return show(cursor, cache->data, 0, cache->rows);
  unpin(visitor);
  show(cursor, 0, 0, 0);
  int64_t line = row >> cache->shift;
  const char *data = look_up(visitor, line, RECENT);
  if (!data && !(data = read_missed(visitor, line))) return 0;
  return show(cursor, data, line << cache->shift, MIN((line + 1) << cache->shift, cache->rows));
}

/* `visitor` is `_VISITOR_BYTES` of row_cache.py. */
int64_t enter(Visitor *visitor, Cache *cache, Source *source, int64_t file, char *buffer) {
  _Static_assert(sizeof(Visitor) <= 192, "row_cache.py must allow for more");
  *visitor = (Visitor){.cursor = {.row_bytes = cache->row_bytes, .move = move},
                       .reader = {.source = source, .file = file, .buffer = buffer},
                       .cache = cache,
                       .stride = 1};
  return is_whole(cache) && show(&visitor->cursor, cache->data, 0, cache->rows);
}

/* It gives back its unused steps if it can, or short visits would always skip the same slots. */
int64_t leave(Visitor *visitor) {
  unpin(visitor);
  __atomic_compare_exchange_n(&visitor->cache->steps, &visitor->end_step, visitor->step, 0,
                              __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return 0;
}

/* The bytes read since it was last asked. */
int64_t collect_traffic(Visitor *visitor) {
  return __atomic_exchange_n(&visitor->reader.bytes_read, 0, __ATOMIC_RELAXED);
}

/* Taking rows: `copy_hits`, a sort of the keys, then `copy_misses`. The key of a miss is its row,
   and below that, in `bits` bits, its place in `targets`, which say where each row goes. */

#define HIT INT64_MAX /* a key that sorts last */

static void copy_row(char *target, const char *row, int64_t bytes) {
  if (bytes == 4) memcpy(target, row, 4);
  else if (bytes == 8) memcpy(target, row, 8);
  else memcpy(target, row, bytes);
}

static int64_t offset_in_line(const Cache *cache, int64_t row) {
  return (row & ((1ll << cache->shift) - 1)) * cache->row_bytes;
}

static inline void prefetch_row(const char *row, int64_t bytes) {
  for (int64_t at = 0; at < MIN(bytes, 1024); at += 64) __builtin_prefetch(row + at);
}

/* A hit reads its hint, and through that its slot and its row. `rows` has 2 * AHEAD more. */
static void prefetch_hits(const Cache *cache, const int64_t *rows) {
  int64_t at = rows[AHEAD] >> cache->shift;
  if (!has_all_slots(cache)) {
    __builtin_prefetch(hint_of(cache, rows[2 * AHEAD] >> cache->shift), 1);
    at = LOAD(*hint_of(cache, at)) >> SLOT_SHIFT;
  }
  __builtin_prefetch(&cache->slots[at], 1);
  prefetch_row(slot_data(cache, at) + offset_in_line(cache, rows[AHEAD]), cache->row_bytes);
}

static inline void copy_rows(const Cache *cache, const int64_t *rows, int64_t count, char *out,
                             int64_t bytes) {
  int64_t ahead = bytes < 64 ? 8 * AHEAD : AHEAD;
  for (int64_t i = 0; i < count; i++) {
    if (i + ahead < count) prefetch_row(cache->data + rows[i + ahead] * bytes, bytes);
    memcpy(out + i * bytes, cache->data + rows[i] * bytes, bytes);
  }
}

/* From a cache that has every row. A constant width makes each copy one instruction. */
static void copy_from_whole(const Cache *cache, int64_t *rows, int64_t count, char *out) {
  if (cache->row_bytes == 4) copy_rows(cache, rows, count, out, 4);
  else if (cache->row_bytes == 8) copy_rows(cache, rows, count, out, 8);
  else copy_rows(cache, rows, count, out, cache->row_bytes);
  for (int64_t i = 0; i < count; i++) rows[i] = HIT;
}

/* Places `begin` to `end` of `keys` hold valid rows, for consecutive rows of `out`, and become
   keys. Returns the number of misses. */
int64_t copy_hits(Visitor *visitor, int64_t *keys, char **targets, int64_t bits, int64_t begin,
                  int64_t end, char *out) {
  Cache *cache = visitor->cache;
  if (is_whole(cache)) {
    copy_from_whole(cache, keys + begin, end - begin, out);
    return 0;
  }
  int64_t misses = 0;
  for (int64_t place = begin; place < end; place++, out += cache->row_bytes) {
    if (cache->slot_count && place + 2 * AHEAD < end) prefetch_hits(cache, keys + place);
    int64_t row = keys[place];
    const char *data = look_up(visitor, row >> cache->shift, FREQUENT);
    if (data) {
      copy_row(out, data + offset_in_line(cache, row), cache->row_bytes);
      unpin(visitor);
      keys[place] = HIT;
    } else {
      keys[place] = row << bits | place, targets[place] = out, misses++;
    }
  }
  return misses;
}

/* How many of the keys one read serves. A key's line is `key >> shift`. */
static int64_t run_length(const Visitor *visitor, const int64_t *keys, int64_t count, int shift) {
  int64_t last = last_in_window(visitor, keys[0] >> shift), length = 1;
  for (; length < count && keys[length] >> shift <= last; length++) {
    int64_t end = position(visitor, (keys[length - 1] >> shift) + 1);
    if (position(visitor, keys[length] >> shift) - end > visitor->reader.source->gap) break;
  }
  return length;
}

static void prefetch_offer(const Cache *cache, int64_t line) {
  if (!has_all_slots(cache) && cache->slot_count) __builtin_prefetch(hint_of(cache, line), 1);
}

/* Copies from the buffer the first `length` of `count` misses. What later ones will write to is
   prefetched, and arrives during their read. */
static void copy_run(Visitor *visitor, const int64_t *keys, int64_t length, int64_t count,
                     char **targets, int64_t bits) {
  Cache *cache = visitor->cache;
  int64_t places = (1ll << bits) - 1, last_line = -1;
  for (int64_t i = 0; i < length; i++) {
    if (i + AHEAD < count) {
      __builtin_prefetch(&targets[keys[i + AHEAD] & places]);
      prefetch_row(targets[keys[i + 2] & places], cache->row_bytes);
    }
    int64_t row = keys[i] >> bits, line = row >> cache->shift;
    const char *data = in_buffer(visitor, line);
    copy_row(targets[keys[i] & places], data + offset_in_line(cache, row), cache->row_bytes);
    if (line != last_line) offer(visitor, last_line = line, data, FREQUENT);
  }
}

/* Returns how many keys it could not serve. If it may not wait, it announces their rows and moves
   them to the front. */
static int64_t copy_runs(Visitor *visitor, int64_t *keys, int64_t count, char **targets,
                         int64_t bits, int may_wait) {
  int64_t shift = bits + visitor->cache->shift, left = 0;
  for (int64_t done = 0, length; done < count; done += length) {
    length = run_length(visitor, keys + done, count - done, shift);
    int64_t first = keys[done] >> shift, last = keys[done + length - 1] >> shift;
    prefetch_offer(visitor->cache, first);
    if (fetch_lines(visitor, first, last, may_wait)) {
      copy_run(visitor, keys + done, length, count - done, targets, bits);
    } else if (may_wait) {
      return count - done;
    } else {
      announce(&visitor->reader, position(visitor, first), position(visitor, last + 1));
      memmove(keys + left, keys + done, length * sizeof *keys);
      left += length;
    }
  }
  return left;
}

/* The keys ascend. Rows that the system has cached come first, and meanwhile the disk gets all the
   others to work on. Returns whether every read went well. */
int64_t copy_misses(Visitor *visitor, int64_t *keys, int64_t count, char **targets, int64_t bits) {
  int64_t left = copy_runs(visitor, keys, count, targets, bits, 0);
  return !copy_runs(visitor, keys, left, targets, bits, 1);
}
