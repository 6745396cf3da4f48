/* A stripe's rows by falling degree. Those whose degrees have as many bits are one class, and keep
   their order, so a byte for each row says where it goes. */

#include <stdint.h>
#include <string.h>

/* Each place depends on the last one of its class, so a few parts of the rows are taken in turn. */
enum { CLASSES = 32, PARTS = 4 };

typedef struct {
  int32_t firsts[PARTS][CLASSES]; /* the place of a class's first row in each part */
  uint8_t classes[];
} order_t;

#define EACH_ROW(count)                                                 \
  for (int64_t i = 0, each = (count + PARTS - 1) / PARTS; i < each; i++) \
    for (int64_t part = 0, row = i; part < PARTS; part++, row += each)  \
      if (row < count)

/* Also adds up the `rows` and the `edges` of each class. */
int64_t classify(const int64_t *offsets, int64_t count, order_t *order, int64_t *restrict rows,
                 int64_t *restrict edges) {
  int32_t counts[PARTS][CLASSES] = {{0}}, place = 0;
  EACH_ROW(count) {
    uint32_t degree = offsets[row + 1] - offsets[row];
    int class = order->classes[row] = __builtin_clz(2 * degree + 1);
    counts[part][class]++, edges[class] += degree;
  }
  for (int class = 0; class < CLASSES; class++)
    for (int part = 0; part < PARTS; part++) {
      order->firsts[part][class] = place;
      place += counts[part][class], rows[class] += counts[part][class];
    }
  return 0;
}

/* `sorted` gets the row in each place. */
int64_t list_rows(const order_t *order, int64_t count, int32_t *restrict sorted) {
  int32_t next[PARTS][CLASSES];
  memcpy(next, order->firsts, sizeof next);
  EACH_ROW(count) sorted[next[part][order->classes[row]]++] = row;
  return 0;
}

static inline void move(const order_t *order, int64_t count, int64_t bytes, int is_sorting,
                        const char *restrict from, char *restrict to) {
  int32_t next[PARTS][CLASSES];
  memcpy(next, order->firsts, sizeof next);
  EACH_ROW(count) {
    int64_t place = next[part][order->classes[row]]++;
    memcpy(to + (is_sorting ? place : row) * bytes, from + (is_sorting ? row : place) * bytes, bytes);
  }
}

/* Copies values of `bytes` for each row into the order, or back. The usual field and the usual
   state get loops of their own. */
int64_t move_values(const order_t *order, int64_t count, int64_t bytes, int64_t is_sorting,
                    const char *from, char *to) {
  if (bytes == 4 && is_sorting) move(order, count, 4, 1, from, to);
  else if (bytes == 8 && !is_sorting) move(order, count, 8, 0, from, to);
  else move(order, count, bytes, is_sorting, from, to);
  return 0;
}
