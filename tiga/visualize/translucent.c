/* Light gathered from near to far. Each pixel holds its colour so far, and the share of what
   lies behind that still gets through. */

#include <math.h>
#include <stdint.h>

typedef struct { double color[3], through; } Light;

static inline void gather(Light *light, const double *color, double alpha) {
  for (int channel = 0; channel < 3; channel++)
    light->color[channel] += light->through * alpha * color[channel];
  light->through *= 1 - alpha;
}

static inline double clamp(double x, double low, double high) {
  return x > low ? (x < high ? x : high) : low;
}

/* A Gaussian in the picture: its centre, its covariance, and where it is cut off. */
typedef struct { double x, y, xx, xy, yy, cutoff, opacity, color[3]; } Splat;

int64_t splats(Light *picture, int64_t width, int64_t height, const Splat *sorted, int64_t count) {
  for (const Splat *s = sorted; s < sorted + count; s++) {
    double determinant = s->xx * s->yy - s->xy * s->xy;
    /* The squared distance, in standard deviations, past which it is cut off or below 1/255. */
    double limit = fmin(s->cutoff * s->cutoff, 2 * log(255 * s->opacity));
    if (!(determinant > 0 && limit >= 0)) continue;
    double across = sqrt(limit * s->xx), down = sqrt(limit * s->yy);
    int64_t left = clamp(s->x - across, 0, width), right = clamp(s->x + across + 1, 0, width);
    int64_t top = clamp(s->y - down, 0, height), end = clamp(s->y + down + 1, 0, height);
    for (int64_t y = top; y < end; y++)
      for (int64_t x = left; x < right; x++) {
        Light *light = &picture[y * width + x];
        if (light->through < 1e-9) continue;
        double dx = x + 0.5 - s->x, dy = y + 0.5 - s->y;
        double squared = (s->yy * dx * dx - 2 * s->xy * dx * dy + s->xx * dy * dy) / determinant;
        if (squared <= limit) gather(light, s->color, s->opacity * exp(-squared / 2));
      }
  }
  return 0;
}

/* A grid has at least two points along each axis, and the outer ones lie on the unit cube. */
static inline double trilinear(const double *grid, const int64_t *shape, const double *at) {
  double part[3];
  int64_t cell = 0, y = shape[2], x = shape[1] * shape[2];
  for (int axis = 0; axis < 3; axis++) {
    double place = clamp(at[axis], 0, 1) * (shape[axis] - 1);
    int64_t index = clamp(place, 0, shape[axis] - 2);
    part[axis] = place - index;
    cell = cell * shape[axis] + index;
  }
  const double *p = grid + cell;
#define MIX(a, b, axis) ((a) + part[axis] * ((b) - (a)))
  double near = MIX(MIX(p[0], p[1], 2), MIX(p[y], p[y + 1], 2), 1);
  double far = MIX(MIX(p[x], p[x + 1], 2), MIX(p[x + y], p[x + y + 1], 2), 1);
  return MIX(near, far, 0);
}

/* A colormap's stop, placed at a density. */
typedef struct { double density, color[3]; } Stop;

static inline void look_up(double density, const Stop *stops, int64_t count, double *color) {
  const Stop *low = stops;
  while (low < stops + count - 2 && low[1].density < density) low++;
  double part = clamp((density - low->density) / (low[1].density - low->density), 0, 1);
  for (int channel = 0; channel < 3; channel++)
    color[channel] = low->color[channel] + part * (low[1].color[channel] - low->color[channel]);
}

/* Samples each ray in the middles of `steps` equal parts of its way through the unit cube. */
int64_t march(Light *lights, const double *rays, int64_t count, const double *eye,
              const double *grid, const int64_t *shape, const Stop *stops, int64_t stop_count,
              int64_t steps, const double *scale) {
  for (const double *ray = rays; ray < rays + 3 * count; ray += 3, lights++) {
    double entry = 0, exit = INFINITY;
    for (int axis = 0; axis < 3; axis++) {
      double one = -eye[axis] / ray[axis], other = (1 - eye[axis]) / ray[axis];
      entry = fmax(entry, fmin(one, other));
      exit = fmin(exit, fmax(one, other));
    }
    if (!(entry < exit)) continue;
    double length = (exit - entry) / steps, at[3], color[3];
    for (int64_t step = 0; step < steps; step++) {
      for (int axis = 0; axis < 3; axis++)
        at[axis] = eye[axis] + (entry + (step + 0.5) * length) * ray[axis];
      double density = trilinear(grid, shape, at);
      if (density <= 0) continue;
      look_up(density, stops, stop_count, color);
      gather(lights, color, 1 - exp(-density * *scale * length));
    }
  }
  return 0;
}
