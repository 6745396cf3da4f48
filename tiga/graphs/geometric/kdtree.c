/* A balanced k-d tree, and the radius and kNN searches in it.

   Node 1 is the root, and node i has the children 2i and 2i + 1. Each has the tight box of its
   points, so outliers and clusters cost nothing extra. A search goes down three levels at a time,
   since the eight boxes there lie side by side and are measured together.

   Distances are compared by their squares. In a tree that is `extreme`, a square could overflow or
   underflow, and the distances themselves are compared. */

#include <math.h>
#include <stdint.h>
#include <string.h>

typedef int64_t i64;

enum { FAN = 8, LEAF = 16, SHORT = 48, PENDING = 64, SORTED = 128 };

#define INLINE static inline __attribute__((always_inline))

typedef struct {
  i64 count, dims, depth, extreme;
  double *points;     /* dims rows of count + LEAF coordinates, in the tree's order */
  i64 *order;         /* the index of the point at each place */
  double *low, *high; /* dims rows of a coordinate for each node */
  i64 *least;         /* the lowest index in each node */
} Tree;

static inline i64 stride_of(const Tree *tree) { return tree->count + LEAF; }
static inline i64 nodes_of(const Tree *tree) { return ((i64)2 << tree->depth) + FAN; }
static inline int is_leaf(const Tree *tree, i64 node) { return node >> tree->depth != 0; }

/* The place of the node's first point if `after` is 0, and past its last if it is 1. */
static inline i64 place_of(const Tree *tree, i64 node, i64 after) {
  int level = 63 - __builtin_clzll(node);
  return (i64)((__int128)(node - ((i64)1 << level) + after) * tree->count >> level);
}

/* Ties go by index, so that repeated points split evenly and kNN has one answer. */
static inline int precedes(double a, i64 a_index, double b, i64 b_index) {
  return (a < b) | ((a == b) & (a_index < b_index));
}

static inline i64 random_below(uint64_t *state, i64 count) {
  *state = *state * 6364136223846793005u + 1442695040888963407u;
  return (i64)((unsigned __int128)*state * (uint64_t)count >> 64);
}

/* Building. */

static inline void swap_points(double *points, i64 *order, i64 stride, i64 dims, i64 a, i64 b) {
  i64 index = order[a];
  order[a] = order[b], order[b] = index;
  for (i64 d = 0; d < dims; d++) {
    double *row = points + d * stride, value = row[a];
    row[a] = row[b], row[b] = value;
  }
}

/* Quickselect: no point before `middle` follows one after it along `axis`. */
INLINE void split(const Tree *tree, i64 dims, i64 axis, i64 begin, i64 middle, i64 end) {
  i64 *order = tree->order, stride = stride_of(tree);
  double *points = tree->points, *keys = points + axis * stride;
  uint64_t state = (uint64_t)end;
  while (begin < middle && middle < end) {
    i64 pivot = begin + random_below(&state, end - begin), front = begin;
    swap_points(points, order, stride, dims, pivot, end - 1);
    double key = keys[end - 1];
    for (i64 i = begin, index = order[end - 1]; i < end - 1; i++) {
      int is_before = precedes(keys[i], order[i], key, index);
      swap_points(points, order, stride, dims, i, front); /* always, to spare a branch */
      front += is_before;
    }
    swap_points(points, order, stride, dims, front, end - 1);
    if (front < middle) begin = front + 1;
    else end = front;
  }
}

/* Builds that many levels from `node` down. Its parent must have been built. */
i64 build(const Tree *tree, i64 node, i64 levels) {
  i64 begin = place_of(tree, node, 0), end = place_of(tree, node, 1), least = INT64_MAX, axis = 0;
  double widest = 0;
  for (i64 d = 0; d < tree->dims; d++) {
    const double *row = tree->points + d * stride_of(tree);
    double low = INFINITY, high = -INFINITY;
#pragma omp simd reduction(min : low) reduction(max : high)
    for (i64 i = begin; i < end; i++) {
      low = row[i] < low ? row[i] : low;
      high = row[i] > high ? row[i] : high;
    }
    tree->low[d * nodes_of(tree) + node] = low, tree->high[d * nodes_of(tree) + node] = high;
    if (high - low > widest) widest = high - low, axis = d;
  }
  for (i64 i = begin; i < end; i++) least = tree->order[i] < least ? tree->order[i] : least;
  tree->least[node] = least;
  if (is_leaf(tree, node)) return 0;
  i64 middle = place_of(tree, 2 * node, 1);
  if (tree->dims == 2) split(tree, 2, axis, begin, middle, end);
  else if (tree->dims == 3) split(tree, 3, axis, begin, middle, end);
  else split(tree, tree->dims, axis, begin, middle, end);
  for (i64 child = 0; child < 2 && levels > 1; child++) build(tree, 2 * node + child, levels - 1);
  return 0;
}

/* Measuring. A box is never farther than a point in it, since rounding is monotonic. */

static inline double gap(double low, double high, double x) {
  double below = low - x, above = x - high, larger = below > above ? below : above;
  return larger > 0 ? larger : 0;
}

static double extreme_distance(i64 dims, const double *low, const double *high, i64 stride,
                               const double *query) {
  double peak = 0, sum = 0;
  for (i64 d = 0; d < dims; d++)
    peak = fmax(peak, gap(low[d * stride], high[d * stride], query[d]));
  double unit = peak > 0x1p300 ? 0x1p600 : peak < 0x1p-300 ? 0x1p-600 : 1;
  for (i64 d = 0; d < dims; d++) {
    double part = gap(low[d * stride], high[d * stride], query[d]) / unit;
    sum += part * part;
  }
  return sqrt(sum) * unit;
}

INLINE void add_squares(i64 dims, const double *low, const double *high, i64 stride, int count,
                        int are_points, const double *restrict query, double *restrict out) {
  for (int i = 0; i < count; i++) out[i] = 0;
  for (i64 d = 0; d < dims; d++, low += stride, high += stride)
#pragma omp simd
    for (int i = 0; i < count; i++) {
      double part = are_points ? low[i] - query[d] : gap(low[i], high[i], query[d]);
      out[i] += part * part;
    }
}

INLINE void measure(const Tree *tree, const double *low, const double *high, i64 stride, int count,
                    int are_points, const double *restrict query, double *restrict out) {
  i64 dims = tree->dims;
  if (tree->extreme)
    for (int i = 0; i < count; i++)
      out[i] = extreme_distance(dims, low + i, high + i, stride, query);
  else if (dims == 3) add_squares(3, low, high, stride, count, are_points, query, out);
  else if (dims == 2) add_squares(2, low, high, stride, count, are_points, query, out);
  else add_squares(dims, low, high, stride, count, are_points, query, out);
}

INLINE void measure_boxes(const Tree *tree, i64 node, const double *query, double *out) {
  measure(tree, tree->low + node, tree->high + node, nodes_of(tree), FAN, 0, query, out);
}

INLINE void measure_points(const Tree *tree, i64 place, const double *query, double *out) {
  measure(tree, tree->points + place, tree->points + place, stride_of(tree), LEAF, 1, query, out);
}

/* How many nodes a step from `node` leads to. Only the root's step may be a short one. */
static inline int fan_of(const Tree *tree, i64 node) {
  return node == 1 && tree->depth % 3 ? 1 << tree->depth % 3 : FAN;
}

/* The k nearest. */

typedef struct {
  double distance;
  i64 index;
} Neighbor;

static inline int is_nearer(Neighbor a, Neighbor b) {
  return a.distance < b.distance || (a.distance == b.distance && a.index < b.index);
}

static inline void sift_down(Neighbor *heap, i64 size, Neighbor item) {
  i64 hole = 0;
  for (i64 child; (child = 2 * hole + 1) < size; hole = child) {
    child += is_nearer(heap[child], heap[child + (child + 1 < size)]);
    if (!is_nearer(item, heap[child])) break;
    heap[hole] = heap[child];
  }
  heap[hole] = item;
}

/* The heap has its farthest first. A short one is kept wholly sorted, which is quicker. */
static inline void replace_farthest(Neighbor *heap, i64 k, Neighbor item) {
  if (k > SORTED) return sift_down(heap, k, item);
  for (; --k && is_nearer(item, heap[1]); heap++) heap[0] = heap[1];
  *heap = item;
}

static void approach(const Tree *tree, i64 node, const double *query, i64 self, Neighbor *heap,
                     i64 k) {
  double distances[LEAF];
  if (is_leaf(tree, node)) {
    i64 begin = place_of(tree, node, 0), size = place_of(tree, node, 1) - begin;
    int near[LEAF], count = 0;
    measure_points(tree, begin, query, distances);
    for (int i = 0; i < size; i++) near[count] = i, count += distances[i] <= heap->distance;
    for (int i = 0; i < count; i++) {
      Neighbor item = {distances[near[i]], tree->order[begin + near[i]]};
      if (is_nearer(item, *heap) && item.index != self) replace_farthest(heap, k, item);
    }
    return;
  }
  int left[FAN], count = 0, fan = fan_of(tree, node);
  measure_boxes(tree, fan * node, query, distances);
  for (int i = 0; i < fan; i++) left[count] = i, count += distances[i] <= heap->distance;
  while (count) { /* the nearest box first; then those that are still near enough */
    int best = left[0], kept = 0;
    for (int i = 1; i < count; i++) best = distances[left[i]] < distances[best] ? left[i] : best;
    if (is_nearer((Neighbor){distances[best], tree->least[fan * node + best]}, *heap))
      approach(tree, fan * node + best, query, self, heap, k);
    for (int i = 0; i < count; i++) {
      int child = left[kept] = left[i];
      kept += (child != best) & (distances[child] <= heap->distance);
    }
    count = kept;
  }
}

/* For each of `rows`, fills that row of `out` from that row of `queries`, nearest first.
   Row 0 may not have the point `first_self`, and so on, unless that is negative. */
i64 nearest(const Tree *tree, const double *queries, const i64 *rows, i64 count, i64 first_self,
            i64 k, Neighbor *heap, i64 *out) {
  for (const i64 *row = rows; row < rows + count; row++) {
    if (row + 4 < rows + count) __builtin_prefetch(queries + row[4] * tree->dims);
    if (row + 1 < rows + count) __builtin_prefetch(out + row[1] * k, 1);
    i64 self = first_self < 0 ? -1 : first_self + *row;
    for (i64 i = 0; i < k; i++) heap[i] = (Neighbor){INFINITY, INT64_MAX};
    approach(tree, 1, queries + *row * tree->dims, self, heap, k);
    for (i64 size = k; size--;) {
      out[*row * k + size] = heap[k > SORTED ? 0 : k - 1 - size].index;
      if (k > SORTED) sift_down(heap, size, heap[size]);
    }
  }
  return 0;
}

/* All within a radius. */

typedef struct {
  double sure, reach; /* what lies between these is doubtful */
  i64 exclude_self;
  /* The rest is for a periodic cell, in which the tree's points lie. Else it is all zero. */
  i64 bits; /* of a shift along all the basis vectors */
  const double *basis, *inverse, *margins;
  const i64 *limits, *widths; /* a shift along a vector is within +-limit, and takes width bits */
  const i64 *multiples;       /* of the user's vectors in each of the basis */
  const int32_t *wraps;       /* of the user's vectors, by which each point was moved */
} Ball;

typedef struct {
  const Tree *tree;
  const Ball *ball;
  const double *query;
  i64 self, code; /* the place of a point to leave out, and the query's shift */
  i64 found, room;
  i64 *keys; /* while it has room, it gets each point's index, then the code, then a doubt bit */
} Search;

static void collect_in_leaves(Search *search, const i64 *leaves, i64 count) {
  const Tree *tree = search->tree;
  double distances[LEAF], near[PENDING + LEAF], reach = search->ball->reach;
  i64 places[PENDING + LEAF], size = 0;
  for (i64 leaf = 0; leaf < count; leaf++) {
    i64 begin = place_of(tree, leaves[leaf], 0), length = place_of(tree, leaves[leaf], 1) - begin;
    measure_points(tree, begin, search->query, distances);
    if (begin <= search->self && search->self < begin + length)
      distances[search->self - begin] = NAN;
    if (search->found > search->room) {
#pragma omp simd reduction(+ : size)
      for (i64 i = 0; i < LEAF; i++) size += (distances[i] <= reach) & (i < length);
      continue;
    }
    for (i64 i = 0; i < length; i++)
      places[size] = begin + i, near[size] = distances[i], size += distances[i] <= reach;
    if (size < PENDING && leaf + 1 < count) continue;
    i64 first = search->found, bits = search->ball->bits, code = search->code;
    for (i64 i = 0, fit = first + size <= search->room ? size : 0; i < fit; i++)
      search->keys[first + i] =
          (tree->order[places[i]] << bits | code) << 1 | (near[i] > search->ball->sure);
    search->found += size, size = 0;
  }
  search->found += size;
}

/* The points in the ball below some nodes of one level. It goes breadth first, as far as a short
   list allows, so that measuring one node need not wait for the last. */
static void collect(Search *search, const i64 *nodes, i64 count) {
  const Tree *tree = search->tree;
  if (is_leaf(tree, *nodes)) return collect_in_leaves(search, nodes, count);
  double distances[FAN], reach = search->ball->reach;
  i64 below[PENDING + FAN], size = 0, fan = fan_of(tree, *nodes);
  for (i64 node = 0; node < count; node++) {
    i64 first = fan * nodes[node];
    measure_boxes(tree, first, search->query, distances);
    for (i64 i = 0; i < FAN; i++)
      below[size] = first + i, size += (distances[i] <= reach) & (i < fan);
    if (size >= PENDING || (size && node + 1 == count)) collect(search, below, size), size = 0;
  }
}

/* `collect` around the point at `place`, and around each of its images near the cell. */
static i64 collect_images(const Tree *tree, const Ball *ball, i64 place, double *query, i64 *keys,
                          i64 room) {
  i64 dims = tree->dims, stride = stride_of(tree), self = ball->exclude_self ? place : -1, root = 1;
  Search search = {tree, ball, query, self, 0, 0, room, keys};
  const double *point = tree->points + place;
  if (!ball->basis) {
    for (i64 d = 0; d < dims; d++) query[d] = point[d * stride];
    collect(&search, &root, 1);
    return search.found;
  }
  i64 first[dims], last[dims], shift[dims];
  for (i64 v = 0; v < dims; v++) {
    double fraction = 0, limit = (double)ball->limits[v];
    for (i64 d = 0; d < dims; d++) fraction += point[d * stride] * ball->inverse[d * dims + v];
    shift[v] = first[v] = (i64)fmax(ceil(-ball->margins[v] - fraction), -limit);
    last[v] = (i64)fmin(floor(1 + ball->margins[v] - fraction), limit);
  }
  for (i64 v = 0; v >= 0;) {
    i64 code = 0, is_moved = 0;
    for (i64 d = 0; d < dims; d++) query[d] = point[d * stride];
    for (v = 0; v < dims; v++) {
      for (i64 d = 0; d < dims; d++) query[d] += (double)shift[v] * ball->basis[v * dims + d];
      code = code << ball->widths[v] | (shift[v] + ball->limits[v]), is_moved |= shift[v];
    }
    search.self = is_moved ? -1 : self, search.code = code;
    collect(&search, &root, 1);
    for (v = dims - 1; v >= 0 && shift[v]++ == last[v]; v--) shift[v] = first[v];
  }
  return search.found;
}

/* Of distinct keys. */
static void sort(i64 *keys, i64 count) {
  for (uint64_t state = (uint64_t)count; count > SHORT;) {
    i64 place = random_below(&state, count), pivot = keys[place], front = 0;
    for (i64 i = 0; i < count; i++) {
      i64 key = keys[i];
      keys[i] = keys[front], keys[front] = key, front += key < pivot;
    }
    if (2 * front < count) sort(keys, front), keys += front, count -= front;
    else sort(keys + front, count - front), count = front;
  }
  i64 copy[SHORT + FAN] = {0}, ranks[SHORT + FAN];
  memcpy(copy, keys, (size_t)count * sizeof *keys);
  for (i64 first = 0; first < count; first += FAN) {
    i64 smaller[FAN] = {0};
    for (i64 i = 0; i < count; i++)
#pragma omp simd
      for (int j = 0; j < FAN; j++) smaller[j] += keys[i] < copy[first + j];
    memcpy(ranks + first, smaller, sizeof smaller);
  }
  for (i64 i = 0; i < count; i++) keys[ranks[i]] = copy[i];
}

/* The multiples of the user's vectors to take from the difference of the two points. */
static inline void decode_image(const Ball *ball, i64 dims, i64 code, i64 source, i64 destination,
                                int32_t *image) {
  for (i64 d = 0; d < dims; d++)
    image[d] = ball->wraps[source * dims + d] - ball->wraps[destination * dims + d];
  for (i64 v = dims - 1; v >= 0; code >>= ball->widths[v--]) {
    i64 shift = (code & (((i64)1 << ball->widths[v]) - 1)) - ball->limits[v];
    for (i64 d = 0; d < dims; d++) image[d] += (int32_t)(shift * ball->multiples[v * dims + d]);
  }
}

/* Sets the degrees of the points from place `begin` to `end`. `query` is room for one point.
   Their keys are kept from keys[span[0]] on, as long as they end by span[1]. `starts` says where,
   or has -1. */
i64 count_within(const Tree *tree, const Ball *ball, i64 begin, i64 end, double *query,
                 i64 *degrees, i64 *keys, i64 *span, i64 *starts) {
  i64 used = span[0], limit = span[1];
  for (i64 place = begin; place < end; place++) {
    i64 room = used < limit ? limit - used : -1;
    i64 degree = collect_images(tree, ball, place, query, keys + used, room);
    degrees[tree->order[place]] = degree;
    if (starts) starts[place] = degree <= room ? used : -1;
    used = degree <= room ? used + degree : limit;
  }
  span[0] = used;
  return 0;
}

/* Lists the edges of the points at `places`, by source. Point `first + i` starts at offsets[i]. */
i64 list_within(const Tree *tree, const Ball *ball, const i64 *places, i64 count, double *query,
                const i64 *keys, const i64 *starts, i64 first, const i64 *offsets, i64 *sources,
                uint8_t *doubtful, int32_t *images) {
  for (const i64 *place = places; place < places + count; place++) {
    if (place + 8 < places + count) __builtin_prefetch(offsets + tree->order[place[8]] - first);
    if (place + 2 < places + count) {
      i64 ahead = offsets[tree->order[place[2]] - first];
      __builtin_prefetch(sources + ahead, 1), __builtin_prefetch(doubtful + ahead, 1);
      if (starts && starts[place[2]] >= 0) __builtin_prefetch(keys + starts[place[2]]);
    }
    i64 row = tree->order[*place], begin = offsets[row - first], end = offsets[row - first + 1];
    if (starts && starts[*place] >= 0)
      memcpy(sources + begin, keys + starts[*place], (size_t)(end - begin) * sizeof *keys);
    else collect_images(tree, ball, *place, query, sources + begin, end - begin);
    sort(sources + begin, end - begin);
    for (i64 edge = begin; edge < end; edge++) {
      i64 key = sources[edge];
      doubtful[edge] = key & 1, sources[edge] = key >> 1 >> ball->bits;
      if (images)
        decode_image(ball, tree->dims, key >> 1, sources[edge], row, images + edge * tree->dims);
    }
  }
  return 0;
}
