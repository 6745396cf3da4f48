/* XXH3 (64 bits, seed 0) for lengths that are multiples of 1 KiB, on a little-endian machine. */

#include <stdint.h>
#include <string.h>

#define STRIPE 64
#define ROUND 1024

/* XXH3's default secret and its primes. */
static const uint64_t SECRET[24] = {
    0xbe4ba423396cfeb8, 0x1cad21f72c81017c, 0xdb979083e96dd4de, 0x1f67b3b7a4a44072,
    0x78e5c0cc4ee679cb, 0x2172ffcc7dd05a82, 0x8e2443f7744608b8, 0x4c263a81e69035e0,
    0xcb00c391bb52283c, 0xa32e531b8b65d088, 0x4ef90da297486471, 0xd8acdea946ef1938,
    0x3f349ce33f76faa8, 0x1d4f0bc7c7bbdcf9, 0x3159b4cd4be0518a, 0x647378d9c97e9fc8,
    0xc3ebd33483acc5ea, 0xeb6313faffa081c5, 0x49daf0b751dd0d17, 0x9e68d429265516d3,
    0xfca1477d58be162b, 0xce31d07ad1b8f88f, 0x280416958f3acb45, 0x7e404bbbcafbd7af};
static const uint64_t PRIME32[3] = {0x9e3779b1, 0x85ebca77, 0xc2b2ae3d};
static const uint64_t PRIME64[5] = {0x9e3779b185ebca87, 0xc2b2ae3d27d4eb4f, 0x165667b19e3779f9,
                                    0x85ebca77c2b2ae63, 0x27d4eb2f165667c5};

static inline uint64_t word(const void *bytes, int offset) {
  uint64_t value;
  memcpy(&value, (const char *)bytes + offset, sizeof value);
  return value;
}

/* As wide as the CPU's registers. A compiler splits a wider vector poorly. */
#if defined(__AVX512F__)
#define LANES 8
#elif defined(__AVX2__)
#define LANES 4
#else
#define LANES 2
#endif
typedef uint64_t Lanes __attribute__((vector_size(8 * LANES)));

static inline Lanes words(const void *bytes, int offset) {
  Lanes value;
  memcpy(&value, (const char *)bytes + offset, sizeof value);
  return value;
}

static inline Lanes low_times_high(Lanes x) {
#if defined(__AVX2__) /* gcc would multiply all 64 bits, at three times the cost */
  __asm__("vpmuludq %2, %1, %0" : "=v"(x) : "v"(x), "v"(x >> 32));
#elif defined(__SSE2__)
  __asm__("pmuludq %1, %0" : "+x"(x) : "x"(x >> 32));
#else
  x = (x & UINT32_MAX) * (x >> 32);
#endif
  return x;
}

/* One round, for the lanes that start at byte `at` of each stripe. */
static inline Lanes absorb(Lanes state, const char *round, int at, int is_last) {
  Lanes sums = {0}, swapped;
#pragma GCC unroll 16
  for (int i = 0; i < ROUND / STRIPE; i++) {
    Lanes value = words(round, i * STRIPE + at);
    state += low_times_high(value ^ words(SECRET, 8 * i + at + (is_last && i == 15)));
    sums += value;
  }
  for (int i = 0; i < LANES; i++) swapped[i] = sums[i ^ 1];
  state += swapped;
  return is_last ? state : (state ^ state >> 47 ^ words(SECRET, 128 + at)) * PRIME32[0];
}

/* The hash of `size` bytes, which come in pieces. */
typedef struct {
  uint64_t state[8];
  int64_t size, done;
} Hash;

static inline Hash new_hash(int64_t size) {
  return (Hash){{PRIME32[2], PRIME64[0], PRIME64[1], PRIME64[2], PRIME64[3], PRIME32[1],
                 PRIME64[4], PRIME32[0]},
                size};
}

static inline void feed(Hash *hash, const char *bytes, int64_t count) {
  Hash own = *hash; /* which `bytes` cannot alias, so it stays in registers */
  for (const char *round = bytes; round < bytes + count; round += ROUND) {
    own.done += ROUND;
#pragma GCC unroll 4
    for (int at = 0; at < STRIPE; at += sizeof(Lanes)) {
      Lanes next = absorb(words(own.state, at), round, at, own.done == own.size);
      memcpy((char *)own.state + at, &next, sizeof next);
    }
  }
  *hash = own;
}

static inline uint64_t digest(const Hash *fed) {
  const uint64_t *state = fed->state;
  uint64_t hash = fed->size * PRIME64[0];
  for (int i = 0; i < 8; i += 2) {
    unsigned __int128 product = state[i] ^ word(SECRET, 11 + 8 * i);
    product *= state[i + 1] ^ word(SECRET, 19 + 8 * i);
    hash += (uint64_t)product ^ (uint64_t)(product >> 64);
  }
  hash = (hash ^ hash >> 37) * 0x165667919e3779f9;
  return hash ^ hash >> 32;
}

static uint64_t checksum(const char *block, int64_t size) {
  Hash hash = new_hash(size);
  feed(&hash, block, size);
  return digest(&hash);
}
