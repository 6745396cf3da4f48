/* Long reads and writes, each in one call. Python has to take the GIL back for each block, and
   threads that work side by side then mostly wait for each other. */

#include <stdint.h>
#include <string.h>
#include <unistd.h>

#include "tiga/paging/xxh3.h"

#define STEP (256 * 1024) /* read this much, then hash it while it is in the nearest caches */

static int read_blocks(int file, int64_t size, int64_t at, char *into, int64_t bytes,
                       const uint64_t *expected) {
  if (pread(file, into, bytes, at) != bytes) return 0;
  for (int64_t done = 0; done < bytes; done += size)
    if (checksum(into + done, size) != *expected++) return 0;
  return 1;
}

/* Blocks of `size`, which divides STEP, start at byte `at`. `into` gets their `bytes` from `skip`
   on: three blocks or more. Returns whether all went well; if not, the general reader finds why. */
int64_t read_checked(int64_t file, int64_t size, int64_t at, int64_t skip, char *into,
                     int64_t bytes, const uint64_t *expected) {
  int64_t end = skip + bytes, first = skip ? size : 0, last = end / size * size;
  char *spare = into + size; /* holds a block of which only a part is wanted */
  if (skip) {
    if (!read_blocks(file, size, at, spare, size, expected)) return 0;
    memcpy(into, spare + skip, size - skip);
  }
  if (last < end) {
    if (!read_blocks(file, size, at + last, spare, size, expected + last / size)) return 0;
    memcpy(into + last - skip, spare, end - last);
  }
  for (int64_t done = first; done < last; done += STEP) {
    int64_t count = last - done < STEP ? last - done : STEP;
    if (!read_blocks(file, size, at + done, into + done - skip, count, expected + done / size))
      return 0;
  }
  return 1;
}

/* No single write passes a multiple of `step` in the file. Returns how many bytes were written;
   if not all, the general writer finds why. */
int64_t write_in_steps(int64_t file, int64_t at, const char *from, int64_t bytes, int64_t step) {
  int64_t done = 0, count = 1;
  while (done < bytes && count > 0) {
    count = step - (at + done) % step;
    count = pwrite(file, from + done, count < bytes - done ? count : bytes - done, at + done);
    done += count > 0 ? count : 0;
  }
  return done;
}
