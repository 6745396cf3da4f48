/* Copies the texts of `count` rows end to end. A negative row has no text. */

#include <stdint.h>
#include <string.h>

#define AHEAD 16

int64_t take_texts(const char *text, const int64_t *offsets, const int64_t *rows, int64_t count,
                   char *out) {
  for (int64_t i = 0; i < count; i++) {
    if (i + AHEAD < count && rows[i + AHEAD] >= 0)
      __builtin_prefetch(text + offsets[rows[i + AHEAD]]);
    if (rows[i] < 0) continue;
    int64_t length = offsets[rows[i] + 1] - offsets[rows[i]];
    memcpy(out, text + offsets[rows[i]], length);
    out += length;
  }
  return 0;
}
