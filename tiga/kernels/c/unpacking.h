/* Packed entries: those of cached tiles, delta-coded in frames that unpack independently.

   An entry is stored as its difference from the one before, modulo 2^32. Within a tile the rows
   ascend, so a difference is small once BIAS has made up for a column that goes down.

   A frame is cut into groups, and a group into eight runs of eight, which are added up side by
   side in the lanes of a vector. A run's differences lie end to end in `width` words of its lane,
   so each has 4 * width bits. Each group has the least width that will do.

   `unpacked` in oracle.py says the same in NumPy. */

typedef __UINT8_TYPE__ u8;
typedef __UINT32_TYPE__ u32;
typedef __INT64_TYPE__ i64;
typedef u32 lanes __attribute__((vector_size(32), aligned(1), may_alias));

enum { FRAME = 2048, RUN = 8, GROUP = 8 * RUN, BIAS = 1 << 12, LEAST_WIDTH = 4 };

typedef struct __attribute__((packed, may_alias)) {
  u32 first; /* stands for the entry before it too */
  u8 widths[FRAME / GROUP];
} header_t;

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (lanes){__VA_ARGS__})
#endif
#define UNROLLED _Pragma("GCC unroll 8")

/* With a constant width, every shift is one too. */
#define WITH_CONSTANT_WIDTH(width, function, ...) \
  switch (width) {                                \
    case 4: function(4, __VA_ARGS__); break;      \
    case 5: function(5, __VA_ARGS__); break;      \
    case 6: function(6, __VA_ARGS__); break;      \
    case 7: function(7, __VA_ARGS__); break;      \
    default: function(8, __VA_ARGS__);            \
  }

/* Of four vectors, as two matrices of 4 by 4: one in their low lanes, one in their high lanes. */
static inline void transpose_halves(lanes *v) {
  lanes a = SHUFFLE(v[0], v[1], 0, 8, 1, 9, 4, 12, 5, 13);
  lanes b = SHUFFLE(v[2], v[3], 0, 8, 1, 9, 4, 12, 5, 13);
  lanes c = SHUFFLE(v[0], v[1], 2, 10, 3, 11, 6, 14, 7, 15);
  lanes d = SHUFFLE(v[2], v[3], 2, 10, 3, 11, 6, 14, 7, 15);
  v[0] = SHUFFLE(a, b, 0, 1, 8, 9, 4, 5, 12, 13);
  v[1] = SHUFFLE(a, b, 2, 3, 10, 11, 6, 7, 14, 15);
  v[2] = SHUFFLE(c, d, 0, 1, 8, 9, 4, 5, 12, 13);
  v[3] = SHUFFLE(c, d, 2, 3, 10, 11, 6, 7, 14, 15);
}

/* Of a matrix of 8 by 8. It spoils `from`. */
static inline void transpose(lanes *from, lanes *to) {
  transpose_halves(from), transpose_halves(from + 4);
  UNROLLED for (int i = 0; i < 4; i++) {
    to[i] = SHUFFLE(from[i], from[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
    to[i + 4] = SHUFFLE(from[i], from[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
  }
}

static inline void read_runs(int width, const lanes *words, lanes *differences) {
  UNROLLED for (int i = 0; i < RUN; i++) {
    int bits = 4 * width, word = i * bits / 32, skip = i * bits % 32;
    lanes value = words[word] >> skip;
    if (skip + bits > 32) value |= words[word + 1] << (32 - skip);
    differences[i] = value & (~0u >> (32 - bits));
  }
}

/* From differences to entries. Each lane of `last` has the entry before, and gets the last. */
static inline void add_up_runs(lanes *runs, lanes *last) {
  lanes total = {0}, zero = {0};
  UNROLLED for (int i = 0; i < RUN; i++) runs[i] = total += runs[i] - BIAS;
  lanes ends = total + SHUFFLE(total, zero, 8, 0, 1, 2, 3, 4, 5, 6);
  ends += SHUFFLE(ends, zero, 8, 8, 0, 1, 2, 3, 4, 5);
  ends += SHUFFLE(ends, zero, 8, 8, 8, 8, 0, 1, 2, 3);
  UNROLLED for (int i = 0; i < RUN; i++) runs[i] += *last + ends - total;
  *last += SHUFFLE(ends, zero, 7, 7, 7, 7, 7, 7, 7, 7);
}

static __attribute__((noinline, unused)) void unpack_frame(const u8 *restrict frame,
                                                           u32 *restrict entries) {
  const header_t *header = (const header_t *)frame;
  const lanes *words = (const lanes *)(header + 1);
  lanes last = (lanes){0} + header->first, runs[RUN];
  for (int group = 0; group < FRAME / GROUP; words += header->widths[group++]) {
    WITH_CONSTANT_WIDTH(header->widths[group], read_runs, words, runs)
    add_up_runs(runs, &last);
    transpose(runs, (lanes *)(entries + group * GROUP));
  }
}
