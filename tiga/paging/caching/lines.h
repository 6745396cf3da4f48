/* A cache of lines, which are runs of rows of one length, for any number of threads and no locks.

   The thread that misses a line reads it into its own buffer, and then offers it to the cache. It
   takes the slot under the clock's hand if it has been used more than the line there, which
   otherwise ages. So rows that are used once, as in a sweep, push out nothing that is in use.

   A table of hints, indexed by a line's low bits, has its slot and its uses. A hint may be stale,
   so a reader pins the slot and then looks which line it has. Of two lines that share a hint, each
   use of the one outside costs the one inside a use, and they swap at zero.

   If there is a slot for every line, each has its own for good, with neither hints nor pins.
   A cache whose rows were chosen beforehand never changes, and has no slots at all. */

#include "tiga/paging/caching/reader.h"
#include "tiga/paging/ranked_bitmap.h"

#define SLOT_SHIFT 4 /* a hint has the uses in the bits below the slot */
#define USES(hint) ((hint) & ((1u << SLOT_SHIFT) - 1))
#define BEING_WRITTEN (INT64_MIN / 2) /* added to a slot's pins */
#define STEPS_DRAWN 8

/* How long uses are remembered: a line loses one in every `patience` turns of the hand. */
typedef struct {
  uint32_t most_uses, patience;
} Policy;

static const Policy RECENT = {3, 1};    /* for cursors: a frontier moves on, and never comes back */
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
  Word *chosen;   /* the rows in `data`, or null */
  char apart[64]; /* threads write what follows */
  int64_t steps;  /* of the hand */
  int64_t filled; /* slots, if every line has one */
} Cache;

/* One thread's use of a cache. */
typedef struct {
  Cache *cache;
  Slot *pinned;
  int64_t step, end_step; /* those of the hand that it has drawn and not yet used */
} Client;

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

static const char *chosen_row(const Cache *cache, int64_t row) {
  return has_member(cache->chosen, row) ? slot_data(cache, rank_of(cache->chosen, row)) : 0;
}

static uint32_t *hint_of(const Cache *cache, int64_t line) {
  return &cache->hints[line & cache->hint_mask];
}

/* If another thread has changed the hint meanwhile, a use is lost and nothing else. */
static void revise(uint32_t *hint, uint32_t seen, uint32_t value) {
  __atomic_compare_exchange_n(hint, &seen, value, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

/* Whether a line's hint is in use for another line that shares it. */
static int is_held_by_rival(const Cache *cache, uint32_t hint, int64_t line) {
  int64_t other = LOAD(cache->slots[hint >> SLOT_SHIFT].tag) - 1;
  return other >= 0 && other != line && !((other ^ line) & cache->hint_mask);
}

static void unpin(Client *client) {
  if (client->pinned) __atomic_fetch_sub(&client->pinned->pins, 1, __ATOMIC_RELEASE);
  client->pinned = 0;
}

/* Counts a use of the line. Returns its bytes, which stay until `unpin`, or null for a miss. */
static const char *look_up(Client *client, int64_t line, Policy policy) {
  Cache *cache = client->cache;
  if (has_all_slots(cache)) return has_line(&cache->slots[line], line) ? slot_data(cache, line) : 0;
  if (cache->chosen) return chosen_row(cache, line);
  if (!cache->slot_count) return 0;
  uint32_t *hint = hint_of(cache, line), seen = LOAD(*hint);
  if (!is_held_by_rival(cache, seen, line)) {
    if (USES(seen) < policy.most_uses) revise(hint, seen, seen + 1);
  } else if (USES(seen)) {
    revise(hint, seen, seen - 1);
  }
  Slot *slot = &cache->slots[seen >> SLOT_SHIFT];
  if (!has_line(slot, line)) return 0;
  client->pinned = slot;
  if (__atomic_fetch_add(&slot->pins, 1, __ATOMIC_ACQUIRE) >= 0 && has_line(slot, line))
    return slot_data(cache, seen >> SLOT_SHIFT);
  unpin(client);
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
static int64_t next_step(Client *client) {
  Cache *cache = client->cache;
  if (client->step == client->end_step) {
    client->step = __atomic_fetch_add(&cache->steps, STEPS_DRAWN, __ATOMIC_RELAXED);
    client->end_step = client->step + STEPS_DRAWN;
    for (int64_t step = client->step; step < client->end_step; step++) {
      int64_t tag = LOAD(cache->slots[step % cache->slot_count].tag);
      if (tag) __builtin_prefetch(hint_of(cache, tag - 1), 1);
    }
  }
  return client->step++;
}

static void offer(Client *client, int64_t line, const char *bytes, Policy policy) {
  Cache *cache = client->cache;
  if (has_all_slots(cache) || !cache->slot_count) return;
  uint32_t *hint = hint_of(cache, line), seen = LOAD(*hint), uses = USES(seen);
  if (is_held_by_rival(cache, seen, line)) {
    if (!uses) write_slot(cache, seen >> SLOT_SHIFT, line, bytes);
    return;
  }
  int64_t step = next_step(client), turn = step / cache->slot_count, at = step % cache->slot_count;
  if (gives_way(cache, at, uses, turn % policy.patience == 0) && write_slot(cache, at, line, bytes))
    STORE(*hint, at << SLOT_SHIFT | uses);
}

/* For a cache with all slots. */
static void fill(Cache *cache, int64_t line, const char *bytes) {
  if (write_slot(cache, line, line, bytes)) __atomic_fetch_add(&cache->filled, 1, __ATOMIC_RELEASE);
}

/* It gives back its unused steps if it can, or short visits would always skip the same slots. */
static void depart(Client *client) {
  unpin(client);
  __atomic_compare_exchange_n(&client->cache->steps, &client->end_step, client->step, 0,
                              __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}
