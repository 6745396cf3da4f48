/* The fast path of the text reader. It takes a block only if every line in it is ordinary, and
   then gives exactly what dialect.py would. It never says what is wrong: dialect.py does.

   A block ends with a newline, which stops every loop here. A function that returns a position
   returns NULL to refuse. */

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef const uint8_t *Position;

enum Kind { IGNORED, INTEGER, STRING, REAL };

typedef struct {
    int64_t kind, output;
} Column;

typedef union {
    int64_t integer;
    double real;
    struct {
        int32_t begin, end;
    } span;
} Cell;

enum { REFUSED = -1, NO_MARK = -1, MOST_DIGITS = 19 /* of an int64; they cannot overflow a uint64 */ };

static inline bool is_digit(uint8_t byte) { return (uint8_t)(byte - '0') < 10; }

static inline Position skip_padding(Position at, uint8_t delimiter) {
    while (*at == ' ' || (*at == '\t' && delimiter != '\t')) at++;
    return at;
}

/* Eight bytes, the first lowest, in which each digit has become its value. */
static inline uint64_t load_word(Position at) {
    uint64_t word;
    memcpy(&word, at, 8);
#if __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    return word ^ 0x3030303030303030u;
}

static inline int leading_digits(uint64_t word) {
    uint64_t others = (word | (word + 0x7676767676767676u)) & 0x8080808080808080u;
    return others ? __builtin_ctzll(others) / 8 : 8;
}

/* The number in a word's first `count` bytes, with no branch on its length. */
static inline uint64_t value_of(uint64_t word, int count) {
    word <<= 64 - 8 * count;
    word = (word * 2561) >> 8 & 0x00FF00FF00FF00FFu;     /* 10 * 2^8 + 1: pairs of digits */
    word = (word * 6553601) >> 16 & 0x0000FFFF0000FFFFu; /* 100 * 2^16 + 1: fours */
    return word * 42949672960001u >> 32;                 /* 10000 * 2^32 + 1 */
}

/* Appends the digits at `at` to `value`. */
static inline Position digits(Position at, Position end, uint64_t *value) {
    static const uint32_t scale[] = {1, 10, 100, 1000, 10000, 100000, 1000000, 10000000, 100000000};
    while (end - at >= 8) {
        uint64_t word = load_word(at);
        int count = leading_digits(word);
        if (count) *value = *value * scale[count] + value_of(word, count);
        at += count;
        if (count < 8) return at;
    }
    for (; is_digit(*at); at++) *value = *value * 10 + (*at - '0');
    return at;
}

static inline Position integer(Position at, Position end, int64_t *out) {
    bool negative = *at == '-';
    Position first = negative ? at + 1 : at;
    uint64_t value = 0;
    at = digits(first, end, &value);
    if (at == first || at - first > MOST_DIGITS || value > (uint64_t)INT64_MAX + negative)
        return NULL;
    if (*first == '0' && (negative || at - first > 1)) return NULL;
    *out = negative ? -value : value;
    return at;
}

static Position real(Position at, Position end, int decimal, double *out) {
    static const double exact[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,
                                   1e8,  1e9,  1e10, 1e11, 1e12, 1e13, 1e14, 1e15,
                                   1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};
    bool negative = *at == '-';
    Position whole = at + (negative || *at == '+');
    uint64_t mantissa = 0;
    Position fraction = at = digits(whole, end, &mantissa);
    int64_t whole_digits = at - whole;
    if (*at == decimal) at = digits(++fraction, end, &mantissa);
    int64_t fraction_digits = at - fraction, count = whole_digits + fraction_digits;
    int64_t exponent = -fraction_digits;
    if ((*at | 0x20) == 'e' || (*at | 0x20) == 'd') {
        bool down = *++at == '-';
        Position first = at + (down || *at == '+');
        uint64_t power = 0;
        at = digits(first, end, &power);
        if (at == first || at - first > 4) return NULL;
        exponent += down ? -power : power;
    }

    char text[64];
    if (count == 0 || count > (int64_t)sizeof text - 8) return NULL;
    if (count <= MOST_DIGITS && mantissa <= 1ull << 53 && llabs(exponent) <= 22) {
        /* Both operands are exact, so the one rounding is the right one (Clinger). */
        *out = exponent < 0 ? mantissa / exact[-exponent] : mantissa * exact[exponent];
    } else { /* without a decimal mark, so that the locale has no say */
        memcpy(text, whole, whole_digits);
        memcpy(text + whole_digits, fraction, fraction_digits);
        snprintf(text + count, sizeof text - count, "e%d", (int)exponent);
        *out = strtod(text, NULL);
    }
    if (negative) *out = -*out;
    return isinf(*out) ? NULL : at;
}

/* The end of a field's text, before any spaces that pad it. */
static inline Position string(Position at, uint8_t stop) {
    Position first = at;
    while (*at != stop && *at >= ' ') at++;
    while (stop != '"' && at > first && at[-1] == ' ') at--;
    return at;
}

static inline Position next_field(Position at, uint8_t delimiter) {
    if (delimiter == ' ') return *at == ' ' || *at == '\t' ? skip_padding(at + 1, ' ') : NULL;
    if (*at != delimiter) at = skip_padding(at, delimiter);
    return *at == delimiter && *at != '\n' ? skip_padding(at + 1, delimiter) : NULL;
}

static inline Position next_line(Position at, uint8_t delimiter) {
    if (*at == '\n') return at + 1;
    while (*at != '\n' && (*at == delimiter || *at == ' ' || *at == '\t')) at++;
    at += *at == '\r';
    return *at == '\n' ? at + 1 : NULL;
}

/* The commonest line of all has two ids of at most eight digits and nothing else. Parses such
   lines for as long as they last, and returns how many there were. */
static int64_t short_pairs(Position *position, Position end, uint8_t delimiter, Cell *firsts,
                           Cell *seconds, int64_t capacity) {
    Position at = *position;
    int64_t rows = 0;
    for (; rows < capacity && end - at > 18; rows++) {
        uint64_t first = load_word(at);
        int first_digits = leading_digits(first);
        Position middle = at + first_digits;
        uint64_t second = load_word(middle + 1);
        int second_digits = leading_digits(second);
        Position last = middle + 1 + second_digits;
        if (__builtin_expect(*last != '\n', 0) && (*last != '\r' || *++last != '\n')) break;
        if (*middle != delimiter || !first_digits || !second_digits) break;
        if (((uint8_t)first == 0 && first_digits > 1) || ((uint8_t)second == 0 && second_digits > 1))
            break;
        firsts[rows].integer = value_of(first, first_digits);
        seconds[rows].integer = value_of(second, second_digits);
        at = last + 1;
    }
    *position = at;
    return rows;
}

/* Parses `block` into `cells`, which has `capacity` rows for each output. A `delimiter` of ' '
   is any run of blanks. Returns the number of rows, and stores the number of lines. */
int64_t scan(Position block, int64_t size, int64_t delimiter, int64_t decimal, int64_t longest_id,
             const Column *columns, int64_t width, Cell *cells, int64_t capacity, int64_t *lines) {
    Position at = block, end = block + size;
    int64_t rows = 0, skipped = 0;
    if (size == 0 || end[-1] != '\n') return REFUSED;
    bool pairs = width == 2 && columns[0].kind == INTEGER && columns[1].kind == INTEGER &&
                 delimiter != '\n';
    while (at < end) {
        if (pairs) {
            rows += short_pairs(&at, end, delimiter, &cells[columns[0].output * capacity + rows],
                                &cells[columns[1].output * capacity + rows], capacity - rows);
            if (at == end) break;
        }
        if (!is_digit(*at)) {
            at = skip_padding(at, delimiter);
            if (at[0] == '#' && at[1] >= 'A' && at[1] <= 'Z') return REFUSED; /* #N/A, perhaps */
            if (*at == '#' || *at == '%' || *at == '\r' || *at == '\n') {
                while (*at != '\r' && *at != '\n') at++;
                if (!(at = next_line(at, delimiter))) return REFUSED;
                skipped++;
                continue;
            }
            /* These may begin an empty row, or a byte order mark. */
            if (*at == ',' || *at == ';' || *at == '\t' || (at[0] == '"' && at[1] == '"') ||
                (at[0] == 0xEF && at[1] == 0xBB))
                return REFUSED;
        }
        if (rows == capacity) return REFUSED;
        for (const Column *column = columns; column < columns + width; column++) {
            if (column > columns && !(at = next_field(at, delimiter))) return REFUSED;
            Cell *cell = &cells[column->output * capacity + rows];
            bool quoted = *at == '"';
            if (__builtin_expect(quoted, 0)) at++;
            if (column->kind == INTEGER) {
                at = integer(at, end, &cell->integer);
            } else if (column->kind == REAL) {
                at = real(at, end, quoted || decimal != delimiter ? decimal : NO_MARK, &cell->real);
            } else {
                Position first = at;
                at = string(first, quoted ? '"' : delimiter);
                if (at == first && (column->kind == STRING || delimiter == ' ')) return REFUSED;
                if (column->kind == STRING) {
                    if (at - first > longest_id) return REFUSED;
                    cell->span.begin = first - block;
                    cell->span.end = at - block;
                }
            }
            if (!at || (quoted && *at++ != '"')) return REFUSED;
        }
        if (!(at = next_line(at, delimiter))) return REFUSED;
        rows++;
    }
    *lines = rows + skipped;
    return rows;
}
