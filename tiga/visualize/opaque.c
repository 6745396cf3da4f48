/* Discs, triangles and lines, drawn into a field with one number a pixel.
   A shape covers the pixels whose centres it contains, and may reach far outside the picture. */

#include <math.h>
#include <stdint.h>

typedef struct { double x, y; } Point;

/* The first of `count` pixels whose centre is at or past `edge`, or else `count`. */
static inline int64_t first_from(double edge, int64_t count) {
  return edge > 0 ? (int64_t)ceil((edge < count ? edge : count) - 0.5) : 0;
}

static inline int is_inside(Point at, int64_t width, int64_t height) {
  return at.x >= 0 && at.x < width && at.y >= 0 && at.y < height;
}

/* Keeps the nearest value at each pixel, or without `nearest` adds them up. */
int64_t discs(double *field, int64_t width, int64_t height, const Point *centres,
              const double *values, const double *depths, int64_t count, const double *radius,
              double *nearest) {
  const double reach = *radius, box = fmax(reach, 0.5) + 1e-6;
  for (int64_t disc = 0; disc < count; disc++) {
    Point at = centres[disc];
    int64_t left = first_from(at.x - box, width), right = first_from(at.x + box, width);
    int64_t top = first_from(at.y - box, height), end = first_from(at.y + box, height);
    /* However small a disc is, it covers the pixel that it lies in. */
    int64_t own = is_inside(at, width, height) ? (int64_t)at.y * width + (int64_t)at.x : -1;
    for (int64_t y = top; y < end; y++)
      for (int64_t x = left; x < right; x++) {
        double dx = x + 0.5 - at.x, dy = y + 0.5 - at.y;
        int64_t pixel = y * width + x;
        int covers = (dx * dx + dy * dy <= reach * reach) | (pixel == own);
        if (!nearest) {
          field[pixel] += covers * values[disc];
        } else if (covers & (depths[disc] <= nearest[pixel])) {
          nearest[pixel] = depths[disc];
          field[pixel] = values[disc];
        }
      }
  }
  return 0;
}

/* Called with the upper end first, so that two triangles agree exactly on the edge they share. */
static inline double x_at(double y, Point upper, Point lower) {
  return upper.x + (y - upper.y) / (lower.y - upper.y) * (lower.x - upper.x);
}

static inline void put_upper_first(Point *a, Point *b) {
  if (a->y > b->y) {
    Point lower = *a;
    *a = *b;
    *b = lower;
  }
}

/* Later triangles cover earlier ones. */
int64_t triangles(double *field, int64_t width, int64_t height, const Point *corners,
                  const double *values, int64_t count) {
  for (int64_t face = 0; face < count; face++) {
    Point a = corners[3 * face], b = corners[3 * face + 1], c = corners[3 * face + 2];
    put_upper_first(&a, &b);
    put_upper_first(&b, &c);
    put_upper_first(&a, &b);
    for (int64_t y = first_from(a.y, height), end = first_from(c.y, height); y < end; y++) {
      double level = y + 0.5;
      int64_t one = first_from(x_at(level, a, c), width);
      int64_t other = first_from(level < b.y ? x_at(level, a, b) : x_at(level, b, c), width);
      for (int64_t x = one < other ? one : other; x < one || x < other; x++)
        field[y * width + x] = values[face];
    }
  }
  return 0;
}

/* One pixel in each row of a steep line, and in each column of any other. */
static void line(double *field, int64_t width, int64_t height, Point a, Point b, double value) {
  int is_steep = fabs(b.y - a.y) > fabs(b.x - a.x);
  if (!is_steep) a = (Point){a.y, a.x}, b = (Point){b.y, b.x};
  put_upper_first(&a, &b);
  int64_t length = is_steep ? height : width;
  for (int64_t step = first_from(a.y, length), end = first_from(b.y, length); step < end; step++) {
    double across = x_at(step + 0.5, a, b);
    Point at = is_steep ? (Point){across, step} : (Point){step, across};
    if (is_inside(at, width, height)) field[(int64_t)at.y * width + (int64_t)at.x] = value;
  }
}

int64_t outlines(double *field, int64_t width, int64_t height, const Point *corners,
                 const double *values, int64_t count) {
  for (int64_t face = 0; face < count; face++)
    for (int side = 0; side < 3; side++)
      line(field, width, height, corners[3 * face + side], corners[3 * face + (side + 1) % 3],
           values[face]);
  return 0;
}
