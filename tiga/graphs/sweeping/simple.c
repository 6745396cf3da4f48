/* Each row's distinct neighbours, itself left out. A thread marks in a bitmap those that it has
   met in the row, and clears the marks afterwards. */

#include <string.h>

#include "tiga/graphs/sweeping/page.h"

/* Where a row's edges start among those of the page, all sides together. */
static int64_t place_of(const page_t *page, int64_t row) {
  int64_t place = 0;
  for (int side = 0; side < page->sides; side++)
    place += page->side[side].offsets[row - page->first_row] - page->side[side].first_edge;
  return place;
}

static int64_t list_unmarked(edges_t edges, uint8_t *marks, int32_t *found) {
  int64_t count = 0;
  for (int64_t edge = 0; edge < edges.count; edge++) {
    int32_t node = edges.columns[edge];
    uint8_t byte = marks[node >> 3], bit = 1 << (node & 7);
    marks[node >> 3] = byte | bit;
    found[count] = node;
    count += !(byte & bit);
  }
  return count;
}

/* Lists each row's neighbours at the row's place in `found`, and returns how many there are. */
int64_t list_distinct(page_t *page, int64_t thread, uint8_t *all_marks, int64_t mark_bytes,
                      int64_t *degrees, int32_t *found) {
  uint8_t *marks = all_marks + thread * mark_bytes;
  int64_t total = 0;
  for (span_t span; take_rows(page, &span);)
    for (int64_t row = span.begin; row < span.end; row++) {
      int32_t *list = found + place_of(page, row);
      int64_t count = 0;
      marks[row >> 3] |= 1 << (row & 7);
      for (int side = 0; side < page->sides; side++)
        count += list_unmarked(edges_of(page, side, row), marks, list + count);
      total += degrees[row - page->first_row] = count;
      if (page->suspends) continue;
      if (page->resumes) memset(marks, 0, mark_bytes);
      for (int64_t at = 0; at < count; at++) marks[list[at] >> 3] = 0;
      marks[row >> 3] = 0;
    }
  return total;
}

/* Moves those lists together. */
int64_t close_gaps(const page_t *page, const int64_t *degrees, int32_t *found) {
  int64_t filled = 0;
  for (int64_t row = 0; row < page->rows; row++) {
    int64_t place = place_of(page, page->first_row + row);
    if (place != filled) memmove(found + filled, found + place, degrees[row] * sizeof *found);
    filled += degrees[row];
  }
  return filled;
}
