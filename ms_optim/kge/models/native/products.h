// Vectors, the exponential and a matrix product, for gradients.h.
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// At -O2, GCC leaves a loop of unknown length scalar. No sum changes its order.
#if !defined(__clang__)
#pragma GCC optimize("tree-vectorize", "vect-cost-model=dynamic", "fp-contract=off")
#endif

// A tile of sums fills the registers that its factors leave.
#if defined(__AVX512F__)
constexpr int WIDTH = 16, TILE_ROWS = 8, TILE_VECTORS = 3;
#elif defined(__AVX2__)
constexpr int WIDTH = 8, TILE_ROWS = 4, TILE_VECTORS = 3;
#elif defined(__aarch64__)
constexpr int WIDTH = 4, TILE_ROWS = 4, TILE_VECTORS = 5;
#else
constexpr int WIDTH = 4, TILE_ROWS = 4, TILE_VECTORS = 3;
#endif
static_assert(WIDTH % TILE_ROWS == 0, "rows are padded to whole vectors, and must fill whole tiles");
constexpr int ROWS_AHEAD = 8;  // A panel's rows lie too far apart for the processor to foresee.

typedef float Floats __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * WIDTH)));

static int64_t round_up(int64_t count, int64_t step) { return (count + step - 1) / step * step; }
static inline Floats splat(float x) { return x - Floats{}; }

static inline float sum_of(Floats x) {
  float sum = 0;
  for (int lane = 0; lane < WIDTH; lane++) sum += x[lane];
  return sum;
}

// For x <= 0: 2^n times Taylor's series of the remainder. NaN stays NaN.
static inline Floats exp_of_negative(Floats x) {
  constexpr float ROUNDER = 12582912.0f;  // Adding it leaves an integer in the low bits.
  Floats shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
  Floats rest = x - n * 0.693359375f + n * 2.12194440e-4f, series = splat(1.0f / 5040);
  constexpr float FACTORIALS[] = {720, 120, 24, 6, 2, 1, 1};
  for (float factorial : FACTORIALS) series = multiply_add(series, rest, splat(1 / factorial));
  Floats power = (Floats)((((Ints)shifted & 0xFF) + 127 & 0xFF) << 23);
  return x < -87.0f ? Floats{} : series * power;
}

static inline Floats sigmoid(Floats x) {
  Floats small = exp_of_negative(x < 0.0f ? x : -x);
  return (x < 0.0f ? small : splat(1)) / (1.0f + small);
}

static float dot(const float* a, const float* b, int64_t count) {
  Floats sums = {};
  int64_t i = 0;
  for (; i + WIDTH <= count; i += WIDTH) sums += *(const Floats*)(a + i) * *(const Floats*)(b + i);
  float sum = sum_of(sums);
  for (; i < count; i++) sum += a[i] * b[i];
  return sum;
}

// An odd number of vectors. Rows that lie a power of two apart compete for a few sets of the cache.
static int64_t pitch_of(int64_t columns) { return round_up(columns, WIDTH) | WIDTH; }

// out = left * right. The rows of `out` and `right` are `columns` long, which is whole vectors,
// and lie `pitch_of(columns)` apart. There is room to round `rows` up to whole tiles.
struct Product {
  float* out;
  const float* left;
  int64_t left_row_stride, left_inner_stride;
  const float* right;
  int64_t rows, inner, columns;

  void run() const {
    int64_t column = 0;
    for (; column + TILE_VECTORS * WIDTH <= columns; column += TILE_VECTORS * WIDTH) {
      panel<TILE_VECTORS>(column);
    }
    for (; column + 2 * WIDTH <= columns; column += 2 * WIDTH) panel<2>(column);
    if (column < columns) panel<1>(column);
  }

  template <int VECTORS> void panel(int64_t column) const {
    const int64_t pitch = pitch_of(columns);
    for (int64_t row = 0; row < rows; row += TILE_ROWS) {
      Floats sums[TILE_ROWS][VECTORS] = {};
      const float *a = left + row * left_row_stride, *b = right + column;
      for (int64_t k = 0; k < inner; k++, a += left_inner_stride, b += pitch) {
        _Pragma("GCC unroll 8") for (int v = 0; v < VECTORS; v++) {
          __builtin_prefetch(b + ROWS_AHEAD * pitch + v * WIDTH);
        }
        _Pragma("GCC unroll 8") for (int i = 0; i < TILE_ROWS; i++) {
          Floats factor = splat(a[i * left_row_stride]);
          _Pragma("GCC unroll 8") for (int v = 0; v < VECTORS; v++) {
            sums[i][v] = multiply_add(factor, ((const Floats*)b)[v], sums[i][v]);
          }
        }
      }
      _Pragma("GCC unroll 8") for (int i = 0; i < TILE_ROWS; i++) {
        Floats* to = (Floats*)(out + (row + i) * pitch + column);
        _Pragma("GCC unroll 8") for (int v = 0; v < VECTORS; v++) to[v] = sums[i][v];
      }
    }
  }
};
