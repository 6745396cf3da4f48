/* What kernels call of products.c. It is compiled once, and the runner hands each kernel its table.
   `REAL` is the type of the elements, and `NAMED` adds that to a name.

   The rows of a matrix are `pitch` elements apart, with zeros up to a multiple of 128 bytes. */

/* A sum of outer products of a column with a row. Dense pairs wait until they fill a block. */
typedef struct {
  long height, width, pitch, block;
  REAL *sum;     /* (height, pitch) */
  REAL *columns; /* (block, height) */
  REAL *rows;    /* (block, pitch) */
  long waiting, terms;
} NAMED(outer_sum);

typedef struct {
  int (*all_finite)(const REAL *x, long count);
  /* results (count, width) = rows (count, depth) @ matrix (depth, width) */
  void (*multiply)(const REAL *rows, long count, long depth, const REAL *matrix, long pitch,
                   int is_finite, REAL *results, long width);
  /* Add `count` outer products, and return how many the sum then has. */
  long (*add_outer)(NAMED(outer_sum) *to, const REAL *columns, const REAL *rows, long count);
  /* Add the sum to `total`, whose elements are `down` and `across` apart, and clear it. */
  void (*move_sum)(NAMED(outer_sum) *from, double *total, long down, long across);
} NAMED(routines);
