/* A page of CSR rows, as `page.py` hands it to a routine. Its indices have been checked.

   Every thread calls the routine with the same page, and takes rows until none is left:

     for (span_t span; take_rows(page, &span);)
       for (int64_t row = span.begin; row < span.end; row++) {
         edges_t edges = edges_of(page, 0, row);
         ...

   A row with more edges than a page holds comes alone, in several pages, on thread 0. */

#include <stdint.h>
#include <time.h>

typedef struct {
  const int64_t *offsets; /* of the page's rows, among all edges */
  const int32_t *columns; /* from `first_edge` on */
  const double *weights;  /* or null */
  int64_t first_edge;
} side_t;

typedef struct {
  int64_t first_row, rows;
  int64_t resumes, suspends; /* its one row began in the page before; goes on in the next */
  int64_t sides;             /* a sweep over in-edges and out-edges has two */
  side_t side[2];
  int64_t step, end_row, deadline;
  int64_t padding[8], next_row; /* the threads write it, so it has a cache line of its own */
} page_t;

typedef struct {
  int64_t begin, end;
} span_t;

typedef struct {
  int64_t count;
  const int32_t *columns;
  const double *weights;
} edges_t;

/* Gives the next few rows that no thread has taken. It gives none after the deadline, so that
   Python sees Ctrl-C; the routine is then called again. */
static inline int take_rows(page_t *page, span_t *span) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  if (now.tv_sec * INT64_C(1000000000) + now.tv_nsec > page->deadline) return 0;
  span->begin = __atomic_fetch_add(&page->next_row, page->step, __ATOMIC_RELAXED);
  span->end = span->begin + page->step < page->end_row ? span->begin + page->step : page->end_row;
  return span->begin < span->end;
}

static inline edges_t edges_of(const page_t *page, int side, int64_t row) {
  const side_t *rows = &page->side[side];
  const int64_t *bounds = &rows->offsets[row - page->first_row];
  int64_t first = bounds[0] - rows->first_edge;
  return (edges_t){bounds[1] - bounds[0], rows->columns + first,
                   rows->weights ? rows->weights + first : 0};
}

/* The rows' columns follow each other up to here, so a routine can prefetch across rows. */
static inline const int32_t *end_of_columns(const page_t *page, int side) {
  const side_t *rows = &page->side[side];
  return rows->columns + (rows->offsets[page->rows] - rows->first_edge);
}
