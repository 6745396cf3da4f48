/* What every generated kernel starts with. It includes no system header: they are slow to parse.
   The float functions have no branches or calls, so that loops over them vectorise. */

typedef __INT8_TYPE__ i8;
typedef __INT16_TYPE__ i16;
typedef __INT32_TYPE__ i32;
typedef __INT64_TYPE__ i64;
typedef __UINT8_TYPE__ u8;
typedef __UINT16_TYPE__ u16;
typedef __UINT32_TYPE__ u32;
typedef __UINT64_TYPE__ u64;
typedef float f32;
typedef double f64;
typedef float _Complex c64;
typedef double _Complex c128;

#define INLINE static inline __attribute__((always_inline, unused))
#define ALIGNED __attribute__((aligned(64)))
#define SIMD _Pragma("omp simd")
#define TO_L1 3
#define TO_L2 2
/* For rows in no order. Intel's cores can have far more lines on their way to L2 than to L1. */
#ifdef __SSE4A__ /* only AMD's have it */
#define TO_BEST_CACHE TO_L1
#else
#define TO_BEST_CACHE TO_L2
#endif
#define PREFETCH(array, bytes, locality) \
  __builtin_prefetch((const char *)((__UINTPTR_TYPE__)(array) + (bytes)), 0, locality)
#define INF __builtin_inff()

#if defined(__FMA__) || defined(__aarch64__)
#define MUL_ADD(a, b, c) __builtin_fmaf(a, b, c)
#else
#define MUL_ADD(a, b, c) ((a) * (b) + (c))
#endif

/* A NaN on either side is the result, as in NumPy. */
#define ORDERED(T) \
  INLINE T maximum_##T(T a, T b) { T m = a > b ? a : b; return a != a ? a : m; } \
  INLINE T minimum_##T(T a, T b) { T m = a < b ? a : b; return a != a ? a : m; } \
  INLINE T abs_##T(T a) { return a < 0 ? -a : a; } \
  INLINE T sign_##T(T a) { return a != a ? a : (T)((a > 0) - (a < 0)); }
ORDERED(i8) ORDERED(u8) ORDERED(i16) ORDERED(u32)
ORDERED(i32) ORDERED(i64) ORDERED(f32) ORDERED(f64)

/* Both sides are evaluated first, which lets the compiler blend instead of branching. */
#define SELECT(T) INLINE T select_##T(int condition, T a, T b) { return condition ? a : b; }
SELECT(i8) SELECT(u8) SELECT(i16) SELECT(u32)
SELECT(i32) SELECT(i64) SELECT(f32) SELECT(f64) SELECT(c64) SELECT(c128)

/* The processor traps on a divisor of 0, and on the least integer over -1. */
#define DIVISION(T) \
  INLINE T quotient_##T(T a, T b) { return b == 0 ? 0 : (i64)b == -1 ? -a : a / b; } \
  INLINE T fmod_##T(T a, T b) { return b == 0 || (i64)b == -1 ? 0 : a % b; }
DIVISION(i8) DIVISION(u8) DIVISION(i16) DIVISION(u32) DIVISION(i32) DIVISION(i64)

INLINE u32 bits_of(f32 x) { return (union { f32 f; u32 u; }){.f = x}.u; }
INLINE f32 from_bits(u32 x) { return (union { u32 u; f32 f; }){.u = x}.f; }

INLINE f32 unpack_half(u16 h) {
  u32 magnitude = (u32)(h & 0x7fff) << 13;
  u32 finite = bits_of(from_bits(magnitude) * 0x1p112f);
  return from_bits((u32)(h & 0x8000) << 16 | (magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite));
}

INLINE u16 pack_half(f32 x) {
  u32 magnitude = bits_of(x) & 0x7fffffff;
  /* Adding one half rounds a subnormal to a multiple of 2^-24. Both forms round ties to even. */
  u32 subnormal = bits_of(from_bits(magnitude) + 0.5f) - bits_of(0.5f);
  u32 normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  u32 half = magnitude < 0x38800000 ? subnormal : normal;
  half = magnitude >= 0x47800000 ? 0x7c00 : half;
  half = magnitude > 0x7f800000 ? 0x7e00 : half;
  return (u16)(bits_of(x) >> 16 & 0x8000) | (u16)half;
}

INLINE f32 round_half(f32 x) { return unpack_half(pack_half(x)); }

INLINE f32 unpack_bfloat(u16 h) { return from_bits((u32)h << 16); }

INLINE f32 round_bfloat(f32 x) {
  u32 nearest = bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1); /* ties go to even */
  return from_bits(x != x ? 0x7fc00000 : nearest & 0xffff0000);
}

INLINE u16 pack_bfloat(f32 x) { return (u16)(bits_of(round_bfloat(x)) >> 16); }

/* On the way to a half. An inexact result is made odd, so that it never looks like a tie there. */
INLINE f32 narrow_to_odd(f64 x) {
  f32 nearest = (f32)x;
  u32 truncated = bits_of(nearest) - (__builtin_fabs(nearest) > __builtin_fabs(x));
  return from_bits(truncated | (nearest != x));
}

INLINE f32 exp_f32(f32 x) {
  const f32 shifter = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
  f32 bounded = x < -104.0f ? 0.0f : x;
  bounded = bounded > 89.0f ? 89.0f : bounded;
  f32 shifted = MUL_ADD(bounded, 1.44269504f, shifter), k = shifted - shifter;
  f32 r = MUL_ADD(k, -1.42860677e-6f, MUL_ADD(k, -0.693145752f, bounded)), r2 = r * r;
  f32 high = MUL_ADD(MUL_ADD(r, 1.0f / 5040, 1.0f / 720), r2, MUL_ADD(r, 1.0f / 120, 1.0f / 24));
  f32 series = 1.0f + MUL_ADD(MUL_ADD(high, r2, MUL_ADD(r, 1.0f / 6, 0.5f)), r2, r);
  /* Two factors, because 2^k alone may be out of range when the result is not. */
  i32 power = (i32)(bits_of(shifted) - bits_of(shifter)), half = power >> 1;
  f32 result = series * from_bits((u32)(half + 127) << 23) * from_bits((u32)(power - half + 127) << 23);
  return x < -104.0f ? 0.0f : result;
}

INLINE f32 log_f32(f32 x) {
  u32 bits = bits_of(x < 0x1p-126f ? x * 0x1p23f : x) - bits_of(0.70710678f);
  f32 k = (f32)((i32)bits >> 23) - (x < 0x1p-126f ? 23.0f : 0.0f);
  f32 m = from_bits((bits & 0x7fffff) + bits_of(0.70710678f)); /* x = m 2^k, with m near 1 */
  f32 s = (m - 1.0f) / (m + 1.0f), z = s * s;
  f32 series = MUL_ADD(MUL_ADD(MUL_ADD(z, 2.0f / 9, 2.0f / 7), z, 2.0f / 5), z, 2.0f / 3);
  f32 result = MUL_ADD(k, 0.693145752f, MUL_ADD(k, 1.42860677e-6f, MUL_ADD(series * z, s, s + s)));
  result = x < INF ? result : x;
  result = x == 0.0f ? -INF : result;
  return x < 0.0f ? __builtin_nanf("") : result;
}

INLINE f32 tanh_f32(f32 x) {
  f32 size = __builtin_fabsf(x), z = x * x;
  f32 series = MUL_ADD(MUL_ADD(MUL_ADD(z, 62.0f / 2835, -17.0f / 315), z, 2.0f / 15), z, -1.0f / 3);
  f32 near_zero = MUL_ADD(series * z, size, size), far = 1.0f - 2.0f / (exp_f32(size + size) + 1.0f);
  return __builtin_copysignf(size < 0.25f ? near_zero : far, x);
}

INLINE i64 splitmix(u64 z) {
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
  z = (z ^ z >> 27) * 0x94d049bb133111ebu;
  return (i64)(z ^ z >> 31);
}

/* The first of a tile's entries that is at least `key`. */
#define SEARCH(T) \
  INLINE i64 search_##T(const T *entries, const i64 *bounds, i64 key) { \
    i64 low = bounds[0], high = bounds[1]; \
    if (low == high || entries[low] >= key) return low; \
    if (entries[high - 1] < key) return high; \
    while (low < high) { \
      i64 middle = low + (high - low) / 2; \
      if (entries[middle] < key) low = middle + 1; else high = middle; \
    } \
    return low; \
  }
SEARCH(u32) SEARCH(i64)

/* The offsets from row `top` to row `bottom`, as int64 that count from the page's first edge. */
INLINE const i64 *row_bounds(const i64 *offsets, i64 narrow, i64 top, i64 bottom, i64 *restrict buffer) {
  const i32 *halves = (const i32 *)offsets;
  if (narrow)
    for (i64 row = top; row <= bottom; row++) buffer[row - top] = halves[row] - halves[0];
  else if (offsets[0])
    for (i64 row = top; row <= bottom; row++) buffer[row - top] = offsets[row] - offsets[0];
  else
    return offsets + top;
  return buffer;
}

INLINE i64 pow_i64(i64 base, i64 exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  i64 result = 1;
  for (; exponent; exponent >>= 1, base *= base)
    if (exponent & 1) result *= base;
  return result;
}
