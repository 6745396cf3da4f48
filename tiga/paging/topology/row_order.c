/* A stripe's rows by falling degree. Those whose degrees have as many bits are one class, and keep
   their order, so a byte for each row says where it goes. */

#include <stdint.h>
#include <string.h>

enum { CLASSES = 32 };

typedef struct {
  int32_t firsts[CLASSES]; /* the place of each class's first row */
  uint8_t classes[];
} order_t;

/* Also adds up the `rows` and the `edges` of each class. */
int64_t classify(const int64_t *offsets, int64_t count, order_t *order, int64_t *restrict rows,
                 int64_t *restrict edges) {
  for (int64_t row = 0; row < count; row++) {
    uint32_t degree = offsets[row + 1] - offsets[row];
    int class = order->classes[row] = __builtin_clz(2 * degree + 1);
    rows[class]++, edges[class] += degree;
  }
  for (int class = 0, first = 0; class < CLASSES; first += rows[class++])
    order->firsts[class] = first;
  return 0;
}

/* `sorted` gets the row in each place. */
int64_t list_rows(const order_t *order, int64_t count, int32_t *restrict sorted) {
  int32_t next[CLASSES];
  memcpy(next, order->firsts, sizeof next);
  for (int64_t row = 0; row < count; row++) sorted[next[order->classes[row]]++] = row;
  return 0;
}

static inline void move(const order_t *order, int64_t count, int64_t bytes, int is_sorting,
                        const char *restrict from, char *restrict to) {
  int32_t next[CLASSES];
  memcpy(next, order->firsts, sizeof next);
  for (int64_t row = 0; row < count; row++) {
    int64_t place = next[order->classes[row]]++;
    memcpy(to + (is_sorting ? place : row) * bytes, from + (is_sorting ? row : place) * bytes, bytes);
  }
}

/* Copies values of `bytes` for each row into the order, or back. */
int64_t move_values(const order_t *order, int64_t count, int64_t bytes, int64_t is_sorting,
                    const char *from, char *to) {
  if (bytes == 4) move(order, count, 4, is_sorting, from, to);
  else if (bytes == 8) move(order, count, 8, is_sorting, from, to);
  else move(order, count, bytes, is_sorting, from, to);
  return 0;
}
