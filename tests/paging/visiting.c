/* Uses a cursor as a traversal would, for the tests of the row cache. */

#include <string.h>

#include "tiga/paging/caching/cursor.h"

/* Copies `length` rows from each start to `out`. Returns whether all were there. */
int64_t copy_runs(Cursor *cursor, const int64_t *starts, int64_t count, int64_t length, char *out) {
  for (int64_t i = 0; i < count; i++)
    for (int64_t row = starts[i], stop = row + length; row < stop;) {
      const void *rows = cursor_at(cursor, row);
      if (!rows) return 0;
      int64_t shown = (stop < cursor->end ? stop : cursor->end) - row;
      memcpy(out, rows, shown * cursor->row_bytes);
      out += shown * cursor->row_bytes, row += shown;
    }
  return 1;
}

int64_t integer(Cursor *cursor, int64_t row) { return cursor_integer(cursor, row); }
