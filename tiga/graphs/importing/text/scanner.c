/* The fast path of the text reader. It goes on for as long as lines are ordinary, and gives exactly
   what dialect.py would. It never says what is wrong: dialect.py does. The same parsers of numbers
   serve cells.py.

   A block ends with a line break, which stops every loop here, and is a Python bytes object, so one
   more byte can be read. A function that returns a position returns NULL to refuse. */

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

typedef const uint8_t *Position;

enum Kind { IGNORED, INTEGER, ID, CELL, REAL, REAL_OR_EMPTY };
enum Marked { COMMENT, ROW, ROW_UNLESS_PROSE };

typedef struct {
    int64_t delimiter; /* ' ' is any run of blanks */
    int64_t decimal, comments[2], marked, width, longest_id, header_length;
} Syntax;

typedef struct {
    int32_t begin, end;
} Span;

typedef struct {
    int64_t kind, output;
} Column;

typedef union {
    int64_t integer;
    double real;
    Span span;
} Cell;

enum { NO_MARK = -1, MOST_DIGITS = 19 /* of an int64; they cannot overflow a uint64 */ };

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
static inline Position string(Position at, Position end, uint8_t stop) {
    const uint64_t ones = 0x0101010101010101u;
    Position first = at;
    for (; end - at >= 8; at += 8) {
        uint64_t word = load_word(at) ^ 0x30 * ones, others = word ^ stop * ones;
        uint64_t stops = (((word - ' ' * ones) & ~word) | ((others - ones) & ~others)) & 0x80 * ones;
        if (stops) {
            at += __builtin_ctzll(stops) / 8;
            break;
        }
    }
    while (*at != stop && *at >= ' ') at++;
    while (stop != '"' && at > first && at[-1] == ' ') at--;
    return at;
}

static inline Position next_field(Position at, uint8_t delimiter) {
    if (delimiter == ' ') return *at == ' ' || *at == '\t' ? skip_padding(at + 1, ' ') : NULL;
    if (*at != delimiter) at = skip_padding(at, delimiter);
    return *at == delimiter && *at != '\n' ? skip_padding(at + 1, delimiter) : NULL;
}

static inline Position after_break(Position at) { return at + 1 + (*at == '\r' && at[1] == '\n'); }

static inline Position next_line(Position at, uint8_t delimiter) {
    if (*at == '\n') return at + 1;
    while (*at != '\n' && (*at == delimiter || *at == ' ' || *at == '\t')) at++;
    return *at == '\r' || *at == '\n' ? after_break(at) : NULL;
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

/* The closing quote of a field that nobody wants, which may hold quotes and line breaks. */
static Position skip_quoted(Position at, Position end, int64_t *breaks) {
    for (; at < end; at++) {
        if (*at == '"' && *++at != '"') return at - 1;
        *breaks += *at == '\n' || (*at == '\r' && at[1] != '\n');
    }
    return NULL;
}

static inline Position line_end(Position at) {
    while (*at != '\r' && *at != '\n') at++;
    return at;
}

static inline bool is_filler(uint8_t byte) {
    return byte == ' ' || byte == '\t' || byte == ',' || byte == ';' || byte == '|';
}

enum Verdict { IS_ROW, IS_SKIPPED, IS_UNCLEAR };

static enum Verdict judge_marked(Position at, const Syntax *syntax) {
    if (at[0] == '#' && at[1] >= 'A' && at[1] <= 'Z') { /* a spreadsheet's #N/A, perhaps */
        Position last = at + 1;
        while (*last >= 'A' && *last <= 'Z') last++;
        if (*last == '/' || *last == '!' || *last == '?') return IS_UNCLEAR;
    }
    Position word = at;
    while (*word == '#' || *word == '%') word++;
    if (syntax->marked == COMMENT || *word == ' ' || *word == '\r' || *word == '\n')
        return IS_SKIPPED;
    int64_t fields = 1, last_filled = 1;
    for (bool between = false; *at != '\r' && *at != '\n'; at++) {
        bool is_blank = *at == ' ' || *at == '\t';
        if (*at == '"') return IS_UNCLEAR;
        if (syntax->delimiter == ' ') {
            last_filled = fields += between && !is_blank;
            between = is_blank;
        } else if (*at == syntax->delimiter) {
            fields++;
        } else if (!is_blank) {
            last_filled = fields;
        }
    }
    if (last_filled > syntax->width || (last_filled == 1 && syntax->width > 1)) return IS_SKIPPED;
    if (syntax->delimiter == ' ' && fields < syntax->width) return IS_SKIPPED;
    return syntax->marked == ROW ? IS_ROW : IS_UNCLEAR;
}

/* What the line at `line` is, unless it simply starts with a digit. */
static inline enum Verdict judge(Position line, Position end, const Syntax *syntax, Position header) {
    int64_t length = syntax->header_length;
    if (length && *line == *header && end - line > length && line[length] < ' ' &&
        !memcmp(line, header, length))
        return IS_UNCLEAR;
    if (*line > ';' && *line < '|' && *line != syntax->comments[0] && *line != syntax->comments[1])
        return IS_ROW;
    Position at = line;
    while (is_filler(*at)) at++;
    if (*at == '\r' || *at == '\n') return IS_SKIPPED;
    if ((at[0] == '"' && at[1] == '"') || (at[0] == 0xEF && at[1] == 0xBB)) return IS_UNCLEAR;
    if (*at != syntax->comments[0] && *at != syntax->comments[1]) return IS_ROW;
    if (at != skip_padding(line, syntax->marked == COMMENT ? ' ' : syntax->delimiter))
        return IS_UNCLEAR;
    return judge_marked(at, syntax);
}

/* Parses one row into `cells`, whose outputs are `capacity` apart. Returns the next line. */
static inline Position row(Position block, Position at, Position end, const Syntax *syntax,
                           const Column *columns, Cell *cells, int64_t capacity, int64_t *breaks) {
    const uint8_t delimiter = syntax->delimiter;
    const int decimal = syntax->decimal;
    at = skip_padding(at, delimiter);
    for (const Column *column = columns, *last = columns + syntax->width; column < last; column++) {
        if (column > columns && !(at = next_field(at, delimiter))) return NULL;
        Cell *cell = &cells[column->output * capacity];
        bool quoted = *at == '"';
        if (__builtin_expect(quoted, 0)) at++;
        if (column->kind == INTEGER) {
            at = integer(at, end, &cell->integer);
        } else if (column->kind == REAL_OR_EMPTY && !quoted && delimiter != ' ' &&
                   (*at == delimiter || *at == '\r' || *at == '\n')) {
            cell->real = NAN;
        } else if (column->kind >= REAL) {
            at = real(at, end, quoted || decimal != delimiter ? decimal : NO_MARK, &cell->real);
        } else if (column->kind == IGNORED && quoted) {
            at = skip_quoted(at, end, breaks);
            if (at && delimiter == ' ' && at[-1] == '"') return NULL; /* perhaps empty */
        } else {
            Position first = at;
            at = string(first, end, quoted ? '"' : delimiter);
            if (at == first && (column->kind == ID || delimiter == ' ')) return NULL;
            if (column->kind == ID && at - first > syntax->longest_id) return NULL;
            if (column->kind != IGNORED) cell->span = (Span){first - block, at - block};
        }
        if (!at || (quoted && *at++ != '"')) return NULL;
    }
    return next_line(at, delimiter);
}

/* Parses `block` from `position` on into `cells`, which has `capacity` rows for each output.
   Returns the number of rows. `counts` gets the lines, the skipped ones, and the new position. */
int64_t scan(Position block, int64_t position, int64_t size, const Syntax *given, Position header,
             const Column *columns, Cell *cells, int64_t capacity, int64_t *counts) {
    const Syntax syntax = *given; /* a copy, which no store to a cell can alias */
    Position at = block + position, end = block + size;
    int64_t rows = 0, skipped = 0, breaks = 0;
    bool pairs = syntax.width == 2 && columns[0].kind == INTEGER && columns[1].kind == INTEGER &&
                 syntax.delimiter != '\n';
    while (at < end) {
        if (pairs) {
            rows += short_pairs(&at, end, syntax.delimiter, &cells[columns[0].output * capacity + rows],
                                &cells[columns[1].output * capacity + rows], capacity - rows);
            if (at == end) break;
        }
        bool is_plain = is_digit(*at) && (!syntax.header_length || *at != *header);
        enum Verdict verdict = is_plain ? IS_ROW : judge(at, end, &syntax, header);
        if (verdict == IS_SKIPPED) {
            at = after_break(line_end(at));
            skipped++;
            continue;
        }
        if (verdict == IS_UNCLEAR || rows == capacity) break;
        int64_t inside = 0;
        Position next = row(block, at, end, &syntax, columns, cells + rows, capacity, &inside);
        if (!next) break;
        at = next;
        breaks += inside;
        rows++;
    }
    counts[0] = rows + skipped + breaks;
    counts[1] = skipped;
    counts[2] = at - block;
    return rows;
}

/* ---- Cells ---- */

enum { LONGEST_NUMBER = 62 };

/* A copy that ends with a newline, as the parsers above expect. */
static inline Position terminated(Position text, Span span, uint8_t *copy) {
    int32_t length = span.end - span.begin;
    if (length <= 0 || length > LONGEST_NUMBER) return NULL;
    memcpy(copy, text + span.begin, length);
    copy[length] = '\n';
    return copy + length;
}

/* The exact magnitude of `12`, `12.0` or `1.2e+01`, if it is whole and fits 64 bits. */
static bool magnitude(Position at, Position end, bool plain, uint64_t *out) {
    if (!is_digit(*at) || (*at == '0' && is_digit(at[1]))) return false;
    uint64_t value = 0;
    int64_t zeros = 0, exponent = 0; /* zeros wait, since the exponent may take them away */
    for (bool fraction = false;; at++) {
        /* `1,000` may be a thousand. */
        if (!plain && !fraction && (*at == '.' || (*at == ',' && end - at != 4)) && is_digit(at[1])) {
            fraction = true;
            continue;
        }
        if (!is_digit(*at)) break;
        exponent -= fraction;
        zeros++;
        if (*at == '0') continue;
        for (; zeros; zeros--)
            if (__builtin_mul_overflow(value, 10, &value)) return false;
        if (__builtin_add_overflow(value, *at - '0', &value)) return false;
    }
    if (!plain && (*at | 0x20) == 'e') {
        bool down = *++at == '-';
        Position first = at + (down || *at == '+');
        uint64_t power = 0;
        at = digits(first, end, &power);
        if (at == first || at - first > 3) return false;
        exponent += down ? -power : power;
    }
    exponent = value ? exponent + zeros : 0;
    for (; exponent > 0; exponent--)
        if (__builtin_mul_overflow(value, 10, &value)) return false;
    *out = value;
    return at == end && exponent == 0;
}

/* Returns how many cells from the first on are whole numbers. `signs` gets whether any is negative,
   and whether any needs the top bit of a uint64. */
int64_t whole_numbers(Position text, const Span *spans, int64_t count, int64_t plain,
                      uint64_t *values, int64_t *signs) {
    for (int64_t i = 0; i < count; i++) {
        uint8_t copy[LONGEST_NUMBER + 2];
        Position end = terminated(text, spans[i], copy);
        bool negative = end && *copy == '-';
        uint64_t value;
        if (!end || !magnitude(copy + negative, end, plain, &value)) return i;
        if (negative && (!value || value > 1ull << 63)) return i;
        signs[0] |= negative;
        signs[1] |= !negative && value >> 63;
        values[i] = negative ? -value : value;
    }
    return count;
}

/* Returns how many cells from the first on are numbers. `007` is a code, and so is an integer
   too long for 64 bits, which a float would round. */
int64_t real_numbers(Position text, const Span *spans, int64_t count, int64_t decimal,
                     double *values) {
    for (int64_t i = 0; i < count; i++) {
        uint8_t copy[LONGEST_NUMBER + 2];
        Position end = terminated(text, spans[i], copy);
        if (!end) return i;
        Position first = copy + (*copy == '-' || *copy == '+'), last = first;
        while (is_digit(*last)) last++;
        if (*first == '0' && last - first > 1) return i;
        if ((end - first == 3 || end - first == 8) && (*first | 0x20) == 'i' &&
            !strncasecmp((const char *)first, "infinity", end - first))
            values[i] = *copy == '-' ? -INFINITY : INFINITY;
        else if (real(copy, end, decimal, &values[i]) != end)
            return i;
        if (last == end && fabs(values[i]) >= 0x1p63) return i;
    }
    return count;
}
