/* Rows of numbers and texts as delimited text.

   A float gets the fewest digits that read back as itself, laid out as Python's repr does. They are
   found by Giulietti's Schubfach method, with the powers of ten that delimited.py computes. */

#include <stdint.h>
#include <string.h>

enum Kind { INT32, INT64, UINT64, FLOAT32, FLOAT64, BOOL, TEXT };
enum { FIRST_POWER = -292 };

typedef struct {
  int64_t kind, width; /* numbers in a row */
  const unsigned char *values;
  const int64_t *offsets;       /* of texts */
  const unsigned char *missing; /* of texts, or null */
} Column;

typedef struct {
  uint64_t high, low;
} Power;

#define TENS(d) d "0" d "1" d "2" d "3" d "4" d "5" d "6" d "7" d "8" d "9"
static const char PAIRS[] = TENS("0") TENS("1") TENS("2") TENS("3") TENS("4") TENS("5") TENS("6")
    TENS("7") TENS("8") TENS("9");

/* Copies have one size, which is faster than an exact one. The output has room to spare for it. */
#define COPY 24

/* Writes the digits so that they end at `end`, and returns where they begin. */
static inline char *digits_before(char *end, uint64_t value) {
  for (; value >= 100; value /= 100) memcpy(end -= 2, PAIRS + value % 100 * 2, 2);
  memcpy(end - 2, PAIRS + value * 2, 2);
  return end - 1 - (value >= 10);
}

static inline char *put_unsigned(char *out, uint64_t value) {
  char room[2 * COPY] = {0}, *first = digits_before(room + COPY, value);
  memcpy(out, first, COPY);
  return out + (room + COPY - first);
}

static inline char *put_signed(char *out, int64_t value) {
  *out = '-';
  return put_unsigned(out + (value < 0), value < 0 ? -(uint64_t)value : (uint64_t)value);
}

static inline char *put_word(char *out, const char *word) {
  memcpy(out, word, strlen(word));
  return out + strlen(word);
}

/* The top word of the product, odd if the product is not exact. */
static inline uint64_t scaled(Power power, uint64_t value) {
  unsigned __int128 low = (unsigned __int128)power.low * value;
  unsigned __int128 product = (unsigned __int128)power.high * value + (uint64_t)(low >> 64);
  return (uint64_t)(product >> 64) | ((uint64_t)product > 1);
}

/* The decimal digits for significand * 2^exponent, which are to be multiplied by 10^*tens. */
static inline uint64_t shortest(uint64_t significand, int exponent, int is_lopsided,
                                const Power *powers, int *tens) {
  int k = (exponent * 1262611 - (is_lopsided ? 524031 : 0)) >> 22;
  int shift = exponent + (-k * 1741647 >> 19) + 1, is_odd = significand & 1;
  Power power = powers[-k - FIRST_POWER];
  /* Four times the value and the bounds of what rounds to it, in units of 10^k. */
  uint64_t lower = scaled(power, (4 * significand - 2 + is_lopsided) << shift) + is_odd;
  uint64_t value = scaled(power, 4 * significand << shift);
  uint64_t upper = scaled(power, (4 * significand + 2) << shift) - is_odd;
  uint64_t digits = value / 4, fewer = digits / 10;
  int down = lower <= 40 * fewer, up = 40 * fewer + 40 <= upper;
  *tens = k + 1;
  if (fewer && down != up) return fewer + up;
  *tens = k;
  down = lower <= 4 * digits, up = 4 * digits + 4 <= upper;
  if (down != up) return digits + up;
  return digits + (value > 4 * digits + 2 || (value == 4 * digits + 2 && digits % 2));
}

static inline char *put_decimal(char *out, uint64_t digits, int tens) {
  for (; digits % 10 == 0; digits /= 10) tens++;
  char room[3 * COPY] = {0}, *first = digits_before(room + COPY, digits);
  int count = room + COPY - first, point = count + tens;
  if (point < -3 || point > 16) {
    out[0] = *first, out[1] = '.';
    memcpy(out + 2, first + 1, COPY);
    out = put_word(out + count + (count > 1), point > 0 ? "e+" : "e-");
    int power = point > 0 ? point - 1 : 1 - point;
    *out = '0';
    return put_unsigned(out + (power < 10), power);
  }
  if (point <= 0) {
    memcpy(out, "0.000", 5);
    memcpy(out + 2 - point, first, COPY);
    return out + 2 - point + count;
  }
  memcpy(out, first, COPY);
  if (tens >= 0) {
    memset(out + count, '0', COPY);
    return put_word(out + point, ".0");
  }
  out[point] = '.';
  memcpy(out + point + 1, first + point, COPY);
  return out + count + 1;
}

static inline char *put_float(char *out, uint64_t bits, int fraction_bits, int exponent_bits,
                              const Power *powers) {
  uint64_t one = (uint64_t)1 << fraction_bits, fraction = bits % one;
  int largest = (1 << exponent_bits) - 1, biased = bits >> fraction_bits & largest, tens;
  if (biased == largest && fraction) return put_word(out, "NaN"); /* Polars does not know "nan" */
  *out = '-';
  out += bits >> (fraction_bits + exponent_bits);
  if (biased == largest) return put_word(out, "inf");
  if (!biased && !fraction) return put_word(out, "0.0");
  int exponent = (biased ? biased : 1) - largest / 2 - fraction_bits;
  uint64_t significand = biased ? one + fraction : fraction;
  uint64_t digits = shortest(significand, exponent, !fraction && biased > 1, powers, &tens);
  return put_decimal(out, digits, tens);
}

/* The bytes of the Unicode white space at `at`, or 0. */
static int space_at(const unsigned char *at, const unsigned char *end) {
  if (*at == ' ' || (*at >= 0x09 && *at <= 0x0d) || (*at >= 0x1c && *at <= 0x1f)) return 1;
  if (*at == 0xc2 && end - at >= 2) return at[1] == 0x85 || at[1] == 0xa0 ? 2 : 0;
  if (*at >> 4 != 0xe || end - at < 3) return 0;
  int code = (at[0] & 15) << 12 | (at[1] & 63) << 6 | (at[2] & 63);
  return 3 * (code == 0x1680 || (code >= 0x2000 && code <= 0x200a) || code == 0x2028 ||
              code == 0x2029 || code == 0x202f || code == 0x205f || code == 0x3000);
}

static int skip_digits(const unsigned char **at, const unsigned char *end) {
  const unsigned char *first = *at;
  while (*at < end && **at >= '0' && **at <= '9') ++*at;
  return *at > first;
}

static int is_negative_number(const unsigned char *at, const unsigned char *end) {
  if (*at++ != '-') return 0;
  int has_digits = skip_digits(&at, end);
  if (at < end && *at == '.') at++, has_digits |= skip_digits(&at, end);
  if (has_digits && at < end && (*at | 32) == 'e') {
    if (++at < end && (*at == '+' || *at == '-')) at++;
    has_digits = skip_digits(&at, end);
  }
  return has_digits && at == end;
}

/* Whether a spreadsheet would run the text, which is not empty. */
static inline int is_formula(const unsigned char *text, const unsigned char *end) {
  if (*text == '\t' || *text == '\r' || *text == '\n') return 1;
  const unsigned char *at = text;
  for (int space; at < end && (space = space_at(at, end));) at += space;
  if (at == end || (*at != '=' && *at != '+' && *at != '-' && *at != '@')) return 0;
  return !is_negative_number(text, end);
}

static inline int needs_quotes(const unsigned char *text, const unsigned char *end) {
  static const char SPECIAL[256] = {['"'] = 1,  [','] = 1,  [';'] = 1,
                                    ['\t'] = 1, ['\r'] = 1, ['\n'] = 1};
  int found = 0;
  const unsigned char *last = end - 1;
  for (const unsigned char *at = text; at < end; at++) found |= SPECIAL[*at];
  while (last > text && *last >> 6 == 2) last--;
  return found || space_at(last, end);
}

/* Formulas get a leading ', and are counted in `escaped`, unless that is null. */
static inline char *put_text(char *out, const unsigned char *text, int64_t length,
                             int64_t *escaped) {
  if (!length) return put_word(out, "\"\"");
  const unsigned char *end = text + length;
  int escape = escaped && is_formula(text, end);
  int quote = needs_quotes(text, end) || (!escape && space_at(text, end));
  if (quote) *out++ = '"';
  if (escape) *out++ = '\'', ++*escaped;
  if (!quote) return (char *)memcpy(out, text, length) + length;
  for (; text < end; text++)
    if ((*out++ = *text) == '"') *out++ = '"';
  *out++ = '"';
  return out;
}

#define VALUE(type) ((const type *)column->values)[i]

/* Writes rows `begin` to `end`, and returns the number of bytes. */
int64_t format_rows(const Column *columns, int64_t count, int64_t begin, int64_t end,
                    int64_t delimiter, const Power *powers, int64_t *escaped, char *first) {
  char *out = first;
  for (int64_t row = begin; row < end; row++) {
    for (const Column *column = columns; column < columns + count; column++) {
      for (int64_t i = row * column->width; i < (row + 1) * column->width; i++) {
        switch (column->kind) {
          case INT32: out = put_signed(out, VALUE(int32_t)); break;
          case INT64: out = put_signed(out, VALUE(int64_t)); break;
          case UINT64: out = put_unsigned(out, VALUE(uint64_t)); break;
          case FLOAT32: out = put_float(out, VALUE(uint32_t), 23, 8, powers); break;
          case FLOAT64: out = put_float(out, VALUE(uint64_t), 52, 11, powers); break;
          case BOOL: out = put_word(out, VALUE(char) ? "true" : "false"); break;
          case TEXT:
            if (column->missing && column->missing[i]) break;
            out = put_text(out, column->values + column->offsets[i],
                           column->offsets[i + 1] - column->offsets[i], escaped);
        }
        *out++ = delimiter;
      }
    }
    out[-1] = '\n';
  }
  return out - first;
}
