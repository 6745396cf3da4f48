/* A cursor shows C the rows of any row source, some at a time. `RowCache.cursors` makes them.
   One thread uses a cursor at a time. The bytes have passed their checksums, but a value may still
   be anything: check an offset or a column before you follow it. */

#ifndef TIGA_CURSOR_H
#define TIGA_CURSOR_H

#include <stdint.h>

typedef struct Cursor {
  const char *data; /* rows `begin` up to `end`: all of them, if the source is in memory */
  int64_t begin, end, row_bytes;
  int (*move)(struct Cursor *, int64_t row);
} Cursor;

/* The address of a row, which the rows up to `cursor->end` follow, valid until the cursor's next
   call. It is null if there is no such row, or if a read failed: `Cursors.check` then says why. */
static inline const void *cursor_at(Cursor *cursor, int64_t row) {
  int is_shown = row >= cursor->begin && row < cursor->end;
  if (__builtin_expect(!is_shown, 0) && !cursor->move(cursor, row)) return 0;
  return cursor->data + (row - cursor->begin) * cursor->row_bytes;
}

/* An element of a vector of int32 or int64, or -1 where `cursor_at` fails. */
static inline int64_t cursor_integer(Cursor *cursor, int64_t row) {
  const void *at = cursor_at(cursor, row);
  return !at ? -1 : cursor->row_bytes == 4 ? *(const int32_t *)at : *(const int64_t *)at;
}

#endif
