/* The two ways to use a cache of lines: cursors, and taking rows by an index. Both look a line up,
   and on a miss have the thread's reader fetch it, use it there, and offer it to the cache. */

#define _GNU_SOURCE
#include "tiga/paging/caching/cursor.h"
#include "tiga/paging/caching/lines.h"

/* All that one thread has. */
typedef struct {
  Cursor cursor;
  Reader reader;
  Client client;
  int64_t stride; /* of the cursor's last read, which doubles while misses follow one another */
} Visitor;

/* Where a line begins, as the reader counts. */
static int64_t position(const Visitor *visitor, int64_t line) {
  return visitor->reader.source->first + line_start(visitor->client.cache, line);
}

static const char *in_buffer(const Visitor *visitor, int64_t line) {
  return visitor->reader.buffer + (position(visitor, line) - visitor->reader.begin);
}

static int buffer_has(const Visitor *visitor, int64_t line) {
  return line >= 0 && line < visitor->client.cache->lines &&
         holds(&visitor->reader, position(visitor, line), position(visitor, line + 1));
}

/* Makes the buffer hold lines `first` to `last`. A cache with all slots keeps all it holds. */
static int fetch_lines(Visitor *visitor, int64_t first, int64_t last, int may_wait) {
  int64_t begin = position(visitor, first), end = position(visitor, last + 1);
  if (holds(&visitor->reader, begin, end)) return 1;
  if (!fetch(&visitor->reader, begin, end, may_wait)) return 0;
  if (has_all_slots(visitor->client.cache)) {
    while (buffer_has(visitor, first - 1)) first--;
    for (; buffer_has(visitor, first); first++)
      fill(visitor->client.cache, first, in_buffer(visitor, first));
  }
  return 1;
}

/* The last line that one read may take with `line`. */
static int64_t last_in_window(const Visitor *visitor, int64_t line) {
  const Cache *cache = visitor->client.cache;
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
  offer(&visitor->client, line, in_buffer(visitor, line), RECENT);
  return in_buffer(visitor, line);
}

static int show(Cursor *cursor, const char *data, int64_t begin, int64_t end) {
  cursor->data = data, cursor->begin = begin, cursor->end = end;
  return 1;
}

static int move(Cursor *cursor, int64_t row) {
  Visitor *visitor = (Visitor *)cursor;
  Cache *cache = visitor->client.cache;
  if (row < 0 || row >= cache->rows) return 0;
  if (is_whole(cache)) return show(cursor, cache->data, 0, cache->rows);
  unpin(&visitor->client);
  show(cursor, 0, 0, 0);
  int64_t line = row >> cache->shift;
  const char *data = look_up(&visitor->client, line, RECENT);
  if (!data && !(data = read_missed(visitor, line))) return 0;
  return show(cursor, data, line << cache->shift, MIN((line + 1) << cache->shift, cache->rows));
}

/* `visitor` is `_VISITOR_BYTES` of row_cache.py. */
int64_t enter(Visitor *visitor, Cache *cache, Source *source, int64_t file, char *buffer) {
  _Static_assert(sizeof(Visitor) <= 192, "row_cache.py must allow for more");
  *visitor = (Visitor){.cursor = {.row_bytes = cache->row_bytes, .move = move},
                       .reader = {.source = source, .file = file, .buffer = buffer},
                       .client = {.cache = cache},
                       .stride = 1};
  return is_whole(cache) && show(&visitor->cursor, cache->data, 0, cache->rows);
}

int64_t leave(Visitor *visitor) {
  depart(&visitor->client);
  return 0;
}

/* The bytes read since it was last asked. */
int64_t collect_traffic(Visitor *visitor) {
  return __atomic_exchange_n(&visitor->reader.bytes_read, 0, __ATOMIC_RELAXED);
}

/* Taking rows: `copy_hits`, a sort of the keys, then `copy_misses`. The key of a miss is its row,
   and below that, in `bits` bits, its place in `targets`, which say where each row goes. */

#define HIT INT64_MAX /* a key that sorts last */
#define AHEAD 8       /* rows between a prefetch and its use */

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
  const char *chosen = cache->chosen ? chosen_row(cache, rows[AHEAD]) : 0;
  if (chosen) prefetch_row(chosen, cache->row_bytes);
  if (!cache->slot_count) return;
  __builtin_prefetch(hint_of(cache, rows[2 * AHEAD] >> cache->shift), 1);
  int64_t at = LOAD(*hint_of(cache, rows[AHEAD] >> cache->shift)) >> SLOT_SHIFT;
  __builtin_prefetch(&cache->slots[at], 1);
  prefetch_row(slot_data(cache, at) + offset_in_line(cache, rows[AHEAD]), cache->row_bytes);
}

/* `copy_hits` for a cache in which every row has its own place. */
static inline int64_t copy_in_place(Cache *cache, int64_t *keys, char **targets, int64_t bits,
                                    int64_t begin, int64_t end, char *out, int64_t bytes) {
  int64_t ahead = bytes < 64 ? 8 * AHEAD : AHEAD, shift = cache->shift, misses = 0;
  Slot *slots = is_whole(cache) ? 0 : cache->slots;
  const char *data = cache->data;
  for (int64_t place = begin; place < end; place++, out += bytes) {
    if (place + ahead < end) {
      prefetch_row(data + keys[place + ahead] * bytes, bytes);
      if (slots) __builtin_prefetch(&slots[keys[place + ahead] >> shift]);
    }
    int64_t row = keys[place];
    if (!slots || has_line(&slots[row >> shift], row >> shift))
      memcpy(out, data + row * bytes, bytes), keys[place] = HIT;
    else
      keys[place] = row << bits | place, targets[place] = out, misses++;
  }
  return misses;
}

/* Places `begin` to `end` of `keys` hold valid rows, for consecutive rows of `out`, and become
   keys. Returns the number of misses. */
int64_t copy_hits(Visitor *visitor, int64_t *keys, char **targets, int64_t bits, int64_t begin,
                  int64_t end, char *out) {
  Cache *cache = visitor->client.cache;
  if (has_all_slots(cache)) { /* a constant width makes each copy one instruction */
    if (cache->row_bytes == 4) return copy_in_place(cache, keys, targets, bits, begin, end, out, 4);
    if (cache->row_bytes == 8) return copy_in_place(cache, keys, targets, bits, begin, end, out, 8);
    return copy_in_place(cache, keys, targets, bits, begin, end, out, cache->row_bytes);
  }
  int64_t misses = 0;
  for (int64_t place = begin; place < end; place++, out += cache->row_bytes) {
    if (place + 2 * AHEAD < end) prefetch_hits(cache, keys + place);
    int64_t row = keys[place];
    const char *data = look_up(&visitor->client, row >> cache->shift, FREQUENT);
    if (data) {
      copy_row(out, data + offset_in_line(cache, row), cache->row_bytes);
      unpin(&visitor->client);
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
  Cache *cache = visitor->client.cache;
  int64_t places = (1ll << bits) - 1, last_line = -1;
  for (int64_t i = 0; i < length; i++) {
    if (i + AHEAD < count) {
      __builtin_prefetch(&targets[keys[i + AHEAD] & places]);
      prefetch_row(targets[keys[i + 2] & places], cache->row_bytes);
    }
    int64_t row = keys[i] >> bits, line = row >> cache->shift;
    const char *data = in_buffer(visitor, line);
    copy_row(targets[keys[i] & places], data + offset_in_line(cache, row), cache->row_bytes);
    if (line != last_line) offer(&visitor->client, line, data, FREQUENT);
    last_line = line;
  }
}

/* Returns how many keys it could not serve. If it may not wait, it announces their rows and moves
   them to the front. */
static int64_t copy_runs(Visitor *visitor, int64_t *keys, int64_t count, char **targets,
                         int64_t bits, int may_wait) {
  int64_t shift = bits + visitor->client.cache->shift, left = 0;
  for (int64_t done = 0, length; done < count; done += length) {
    length = run_length(visitor, keys + done, count - done, shift);
    int64_t first = keys[done] >> shift, last = keys[done + length - 1] >> shift;
    prefetch_offer(visitor->client.cache, first);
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
