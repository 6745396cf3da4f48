/* Weighted draws, by descending a tree of sums over all the edges.

   A branch of level 0 has the weights of 16 consecutive edges, and one of a higher level the sums
   of 16 branches below it. A row copies the branches that it visits, less what lies outside its
   range. To draw without replacement it zeroes the edge in its copy and adds up the path again.
   Nothing is subtracted, so a small weight beside a huge one keeps its chance. */

#include "tiga/paging/caching/cursor.h"
#include "tiga/graphs/sampling/random.h"

enum { BITS = 4, WIDTH = 1 << BITS, FAILED = -1 };

typedef struct Branch {
  double weights[WIDTH];
  struct Branch *children[WIDTH]; /* those that have been copied */
} Branch;

typedef struct {
  Cursor *tree;
  const int64_t *levels; /* where each one starts in the tree */
  int64_t begin, end;    /* the row's edges */
  Branch *spare;
} Row;

static double total(const Branch *branch) {
  double sum = 0;
  for (int i = 0; i < WIDTH; i++) sum += branch->weights[i];
  return sum;
}

/* The row's copy of a branch, or NULL if a read failed. */
static Branch *copy(Row *row, int level, int64_t number) {
  const double *stored = cursor_at(row->tree, row->levels[level] + number);
  if (!stored) return 0;
  Branch *branch = row->spare++;
  for (int i = 0; i < WIDTH; i++) branch->weights[i] = stored[i], branch->children[i] = 0;
  int64_t span = (int64_t)1 << BITS * level;
  for (int i = 0; i < WIDTH; i++) {
    int64_t child = number * WIDTH + i, begin = child * span, end = begin + span;
    if (end <= row->begin || begin >= row->end) {
      branch->weights[i] = 0;
    } else if (begin < row->begin || end > row->end) {
      if (!(branch->children[i] = copy(row, level - 1, child))) return 0;
      branch->weights[i] = total(branch->children[i]);
    }
  }
  return branch;
}

/* A child in proportion to its weight. Rounding never picks one that has none. */
static int choose(const Branch *branch, Random *random) {
  double rest = random_fraction(random) * total(branch);
  int chosen = 0;
  for (int i = 0; i < WIDTH && rest >= 0; i++) {
    if (branch->weights[i] > 0) chosen = i;
    rest -= branch->weights[i];
  }
  return chosen;
}

/* The position of an edge below `branch`. */
static int64_t descend(Row *row, Branch *branch, int level, int64_t number, Random *random,
                       int replace) {
  int i = choose(branch, random);
  int64_t child = number * WIDTH + i;
  if (!level) {
    if (!replace) branch->weights[i] = 0;
    return child;
  }
  if (!branch->children[i] && !(branch->children[i] = copy(row, level - 1, child))) return FAILED;
  int64_t position = descend(row, branch->children[i], level - 1, child, random, replace);
  if (!replace) branch->weights[i] = total(branch->children[i]);
  return position;
}

static int draw_row(Row row, Random random, int replace, int64_t count, int64_t *out) {
  int level = 0;
  while ((row.begin ^ (row.end - 1)) >> BITS * level >> BITS) level++;
  int64_t number = row.begin >> BITS * level >> BITS;
  Branch *root = copy(&row, level, number);
  if (!root) return FAILED;
  int64_t i = 0;
  for (; i < count && total(root) > 0; i++)
    if ((out[i] = descend(&row, root, level, number, &random, replace)) == FAILED) return FAILED;
  for (; i < count; i++) out[i] = -1;
  return 0;
}

/* Fills `positions`, from `offsets[row]` to `offsets[row + 1]`, out of each row's range, and with
   -1 once no weight is left there. `branches` has room for the copies of one row. */
int64_t draw(const int64_t (*ranges)[2], const uint64_t *keys, const int64_t *offsets, int64_t rows,
             int64_t replace, Cursor *tree, const int64_t *levels, Branch *branches,
             int64_t *positions) {
  for (int64_t i = 0; i < rows; i++) {
    Row row = {tree, levels, ranges[i][0], ranges[i][1], branches};
    int64_t count = offsets[i + 1] - offsets[i];
    if (count && draw_row(row, random_from(keys[i]), replace, count, positions + offsets[i]))
      return FAILED;
  }
  return 0;
}

/* Removes each -1 from `positions`, and moves the offsets to match. */
int64_t compact(int64_t *offsets, int64_t rows, int64_t *positions) {
  int64_t kept = 0, next = 0;
  for (int64_t row = 1; row <= rows; row++) {
    for (; next < offsets[row]; next++)
      if (positions[next] >= 0) positions[kept++] = positions[next];
    offsets[row] = kept;
  }
  return kept;
}
