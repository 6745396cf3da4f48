/* Reads any bytes of a source into one thread's buffer, and checks them. It tries three ways:

   1. The sectors that hold the bytes, if their checksums are known.
   2. The whole checksum blocks that hold them, against the file's table of checksums.
   3. Python, which can read every source, and which explains any fault that the others met.

   The last two note the checksum of each sector that passed. So a large block is read whole only
   once, and what is read of it later is checked all the same. */

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include "tiga/paging/xxh3.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_RELAXED)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELAXED)
#define CHECKSUMS_AT_ONCE 256
#define PIECE 2048 /* blocks and sectors are this, doubled some times */
#define LARGEST_BLOCK (1 << 20)

/* The same as `_Source` in reader.py. Positions count from byte `origin` of the file. */
typedef struct {
  int64_t origin, size, first; /* `first` is the position of row 0 */
  int64_t block, table;        /* a block of 0 has no checksums; a table of -1 only Python has */
  int64_t sector;
  uint64_t *known; /* the checksum of each sector, or 0; may be null */
  int64_t window;  /* one read takes lines that begin in the same aligned window of this size */
  int64_t gap;     /* reading through this many bytes is quicker than another read */
  int64_t capacity; /* of each reader's buffer */
  void (*ask_python)(int64_t begin, int64_t end, char *into, int64_t *done);
  int64_t has_failed; /* until Python has raised the error */
} Source;

typedef struct {
  Source *source;
  int64_t file; /* a descriptor, or -1 if only Python can read the source */
  char *buffer;
  int64_t begin, end; /* what the buffer holds */
  int64_t bytes_read;
  int may_wait; /* for the disk */
} Reader;

static int read_range(Reader *reader, int64_t begin, int64_t bytes, char *into) {
  int64_t file = reader->file, at = reader->source->origin + begin, done = -1;
  if (reader->may_wait) done = pread(file, into, bytes, at);
#ifdef RWF_NOWAIT
  else done = preadv2(file, &(struct iovec){into, bytes}, 1, at, RWF_NOWAIT);
#endif
  if (done == bytes) reader->bytes_read += bytes;
  return done == bytes;
}

static int read_file(Reader *reader) {
  return read_range(reader, reader->begin, reader->end - reader->begin, reader->buffer);
}

static int holds(const Reader *reader, int64_t begin, int64_t end) {
  return reader->begin <= begin && end <= reader->end;
}

/* Aims at the whole units around some bytes. Returns whether they exist and fit the buffer. */
static int cover(Reader *reader, int64_t unit, int64_t begin, int64_t end) {
  reader->begin = begin / unit * unit;
  reader->end = (end + unit - 1) / unit * unit;
  return reader->end <= reader->source->size &&
         reader->end - reader->begin <= reader->source->capacity;
}

static int read_known_sectors(Reader *reader, int64_t begin, int64_t end) {
  const Source *source = reader->source;
  int64_t sector = source->sector;
  if (!source->known || !cover(reader, sector, begin, end)) return 0;
  uint64_t *known = source->known + reader->begin / sector;
  int64_t count = (reader->end - reader->begin) / sector;
  for (int64_t i = 0; i < count; i++)
    if (!LOAD(known[i])) return 0;
  if (!read_file(reader)) return 0;
  for (int64_t i = 0; i < count; i++)
    if (checksum(reader->buffer + i * sector, sector) != LOAD(known[i])) return 0;
  return 1;
}

/* Whether the block at `start` has that checksum. What the buffer lacks of it passes through a
   small one of its own. */
static int check_block(Reader *reader, int64_t start, uint64_t expected) {
  const Source *source = reader->source;
  int64_t stop = start + source->block, spare_begin = 0, spare_end = 0, sectors = 0;
  char spare[8 * PIECE];
  uint64_t sums[LARGEST_BLOCK / PIECE];
  Hash block = new_hash(source->block), sector = new_hash(source->sector);
  for (int64_t at = start; at < stop; at += PIECE) {
    int is_held = holds(reader, at, at + PIECE);
    if (!is_held && at >= spare_end) {
      spare_begin = at, spare_end = MIN(at + 8 * PIECE, at < reader->begin ? reader->begin : stop);
      if (!read_range(reader, at, spare_end - at, spare)) return 0;
    }
    char *piece = is_held ? reader->buffer + (at - reader->begin) : spare + (at - spare_begin);
    feed(&block, piece, PIECE);
    if (source->known) feed(&sector, piece, PIECE);
    if (sector.done == sector.size) {
      sums[sectors++] = digest(&sector);
      sector = new_hash(sector.size);
    }
  }
  if (digest(&block) != expected) return 0;
  for (int64_t i = 0; i < sectors; i++) STORE(source->known[start / source->sector + i], sums[i]);
  return 1;
}

/* It leaves a file's short last block to Python. */
static int read_whole_blocks(Reader *reader, int64_t begin, int64_t end) {
  const Source *source = reader->source;
  int64_t block = source->block, first = begin / block, count = (end - 1) / block + 1 - first;
  if (source->table < 0 || (first + count) * block > source->size) return 0;
  if (!cover(reader, block, begin, end) && !cover(reader, PIECE, begin, end)) return 0;
  if (!read_file(reader)) return 0;
  uint64_t expected[CHECKSUMS_AT_ONCE];
  for (int64_t i = 0; i < count; i++) {
    int64_t at = i % CHECKSUMS_AT_ONCE, bytes = 8 * MIN(count - i, CHECKSUMS_AT_ONCE);
    if (!at && pread(source->table, expected, bytes, 8 * (first + i)) != bytes) return 0;
    if (!check_block(reader, (first + i) * block, expected[at])) return 0;
  }
  return 1;
}

static int read_in_c(Reader *reader, int64_t begin, int64_t end) {
  if (reader->file < 0) return 0;
  if (!reader->source->block) return cover(reader, 1, begin, end) && read_file(reader);
  return read_known_sectors(reader, begin, end) || read_whole_blocks(reader, begin, end);
}

static void note_sectors(Reader *reader) {
  const Source *source = reader->source;
  int64_t sector = source->sector;
  for (int64_t i = (reader->begin + sector - 1) / sector; i < reader->end / sector; i++)
    STORE(source->known[i], checksum(reader->buffer + (i * sector - reader->begin), sector));
}

static int read_in_python(Reader *reader, int64_t begin, int64_t end) {
  Source *source = reader->source;
  if (LOAD(source->has_failed)) return 0;
  int widens = source->known && (cover(reader, source->block, begin, end) ||
                                 cover(reader, source->sector, begin, end));
  if (!widens) cover(reader, 1, begin, end);
  int64_t done = 0;
  source->ask_python(reader->begin, reader->end, reader->buffer, &done);
  if (!done) STORE(source->has_failed, 1);
  else if (source->known) note_sectors(reader);
  return done;
}

/* Makes the buffer hold those bytes. Unless it may wait, it tries only the system's page cache. */
static int fetch(Reader *reader, int64_t begin, int64_t end, int may_wait) {
  if (holds(reader, begin, end)) return 1;
  reader->may_wait = may_wait;
  if (read_in_c(reader, begin, end) || (may_wait && read_in_python(reader, begin, end))) return 1;
  reader->begin = reader->end = 0;
  return 0;
}

/* Has the disk start on bytes that will be fetched soon. The system then reads no others. */
static void announce(const Reader *reader, int64_t begin, int64_t end) {
#ifdef POSIX_FADV_WILLNEED
  const Source *source = reader->source;
  int64_t is_known = source->known && LOAD(source->known[begin / source->sector]);
  int64_t unit = is_known ? source->sector : MAX(MIN(source->block, source->window), 1);
  begin = begin / unit * unit, end = (end + unit - 1) / unit * unit;
  if (reader->file >= 0)
    posix_fadvise(reader->file, source->origin + begin, end - begin, POSIX_FADV_WILLNEED);
#endif
}
