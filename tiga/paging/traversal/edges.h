/* One thread's access to the edges of any row, through the cursors of an `EdgeReader`.
   Offsets and columns may come from a file. Whoever meets a bad one returns UNREADABLE. */

#include <time.h>

#include "tiga/paging/caching/cursor.h"

#define UNREADABLE (-1)

/* A row may take nanoseconds or wait for a disk, so only a clock tells when to return to Python,
   for Ctrl-C and progress. */
#define WORK_BETWEEN_CLOCKS 256 /* edges and rows */

static inline int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

static inline int64_t time_to_pause(void) { return now() + 50; /* milliseconds */ }

typedef struct {
  Cursor *offsets, *columns, *fields[];
} Edges;

typedef struct {
  int64_t first, last;
} Range;

/* Consecutive edges that are all in memory. They stay there until the next run is asked for. */
typedef struct {
  int64_t count, is_wide;
  const void *columns;
} Run;

/* Whether the row's offsets are in order. One past the edges is noticed by `next_run`. */
static inline int range_of(const Edges *edges, int64_t row, Range *range) {
  Cursor *offsets = edges->offsets;
  if (row >= offsets->begin && row + 1 < offsets->end && offsets->row_bytes == 8) {
    const int64_t *pair = (const int64_t *)offsets->data + (row - offsets->begin);
    *range = (Range){pair[0], pair[1]};
  } else {
    range->first = cursor_integer(offsets, row);
    range->last = cursor_integer(offsets, row + 1);
  }
  return range->first >= 0 && range->first <= range->last;
}

/* The first edges of `range`, with a pointer into each of `width` fields; none if a read fails. */
static inline Run next_run(const Edges *edges, Range range, int width, const void **fields) {
  const void *columns = cursor_at(edges->columns, range.first);
  if (!columns) return (Run){0};
  int64_t end = range.last < edges->columns->end ? range.last : edges->columns->end;
  for (int i = 0; i < width; i++) {
    if (!(fields[i] = cursor_at(edges->fields[i], range.first))) return (Run){0};
    if (edges->fields[i]->end < end) end = edges->fields[i]->end;
  }
  return (Run){end - range.first, edges->columns->row_bytes == 8, columns};
}

/* Up to `most` of the first edges, as far as the cursor shows them already. */
static inline Run run_at_hand(const Edges *edges, Range range, int64_t most) {
  const Cursor *cursor = edges->columns;
  if (range.first < cursor->begin || range.last > cursor->end) return (Run){0};
  const char *columns = cursor->data + (range.first - cursor->begin) * cursor->row_bytes;
  int64_t count = range.last - range.first;
  return (Run){count < most ? count : most, cursor->row_bytes == 8, columns};
}

/* Unsigned, so that one comparison with the number of nodes checks it. */
static inline uint64_t column_of(Run run, int64_t i) {
  return run.is_wide ? ((const int64_t *)run.columns)[i] : ((const int32_t *)run.columns)[i];
}

/* gcc would otherwise find that these do nothing, and drop their calls. */
#define PREFETCHER static inline __attribute__((always_inline))

/* A row that the cursor does not show gives a useless address, which costs less than a test. */
PREFETCHER void prefetch_row(const Cursor *cursor, int64_t row) {
  __builtin_prefetch((void *)((uintptr_t)cursor->data + (row - cursor->begin) * cursor->row_bytes));
}

/* Even a few edges often lie in two lines of the processor's cache. */
PREFETCHER void prefetch_edges(const Cursor *cursor, Range range) {
  prefetch_row(cursor, range.first);
  prefetch_row(cursor, range.last - range.first > 16 ? range.first + 16 : range.last - 1);
}
