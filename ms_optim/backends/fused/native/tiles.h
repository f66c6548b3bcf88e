// Matrix products on the CPU. A matrix lies in square tiles, one column of tiles after another, so
// that a product reads both factors in order.
constexpr int SIDE = 32, VECTORS_IN_A_ROW = SIDE / WIDTH;
// The sums of a product that stay in registers, and the tiles that they run through. Adding those
// partial sums, and not each term, also keeps a long sum of equal terms accurate.
#if defined(__aarch64__)
constexpr int HELD_ROWS = 4, HELD_VECTORS = 4, DEPTH = 4;
#else
constexpr int HELD_ROWS = WIDTH == 16 ? 8 : WIDTH == 8 ? 6 : 4, HELD_VECTORS = 2, DEPTH = 4;
#endif

typedef Floats Vector __attribute__((may_alias));
struct Tile {
  Vector at[SIDE][VECTORS_IN_A_ROW];
  DEVICE float* row(int r) const { return (float*)at[r]; }
};

static int64_t tiles_in(int64_t side) { return (side + SIDE - 1) / SIDE; }

struct Tiled {
  Tile* tiles;
  int64_t rows;  // Of tiles.

  // An odd number. Columns that lie a power of two apart compete for a few sets of the cache.
  int64_t pitch() const { return rows | 1; }
  Tile& at(int64_t row, int64_t column) const { return tiles[column * pitch() + row]; }
};

// Some products of tiles. Those of `left` lie `stride` apart, and may count as transposed.
template <bool TRANSPOSED> struct Products {
  const Tile *left, *right;
  int64_t stride, count;
  bool is_first;

  template <int ROWS> DEVICE void add_to(Tile& sum, int row, int vector, const char* ahead) const {
    Floats held[ROWS][HELD_VECTORS] = {};
    for (int64_t tile = 0; tile < count; tile++) {
      const float* a = left[tile * stride].row(0) + (TRANSPOSED ? row : row * SIDE);
      const Vector* b = &right[tile].at[0][vector];
      for (int pair = 0; pair < SIDE; pair += 2) {
        __builtin_prefetch(ahead + tile * sizeof(Tile) + pair * 32, 0, 2);
        UNROLL for (int k = pair; k < pair + 2; k++) {
          UNROLL for (int r = 0; r < ROWS; r++) {
            const Floats factor = splat(TRANSPOSED ? a[k * SIDE + r] : a[r * SIDE + k]);
            UNROLL for (int v = 0; v < HELD_VECTORS; v++) {
              held[r][v] = multiply_add<Floats>(factor, b[k * VECTORS_IN_A_ROW + v], held[r][v]);
            }
          }
        }
      }
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
      UNROLL for (int v = 0; v < HELD_VECTORS; v++) {
        Vector& total = sum.at[row + r][vector + v];
        total = is_first ? held[r][v] : total + held[r][v];
      }
    }
  }

  // Each run through the tiles fetches a quarter of those of `right` that follow.
  DEVICE void add_to(Tile& sum) const {
    int runs = 0;
    auto ahead = [&] { return (const char*)(right + count) + runs++ % 4 * (sizeof(Tile) / 4); };
    for (int vector = 0; vector < VECTORS_IN_A_ROW; vector += HELD_VECTORS) {
      constexpr int REST = HELD_ROWS == 6 ? 8 : 0;
      for (int row = 0; row < SIDE - REST; row += HELD_ROWS) add_to<HELD_ROWS>(sum, row, vector, ahead());
      for (int row = SIDE - REST; row < SIDE; row += 4) add_to<4>(sum, row, vector, ahead());
    }
  }
};

template <bool TRANSPOSED>
static void multiply(Tile& sum, const Tile* left, int64_t stride, const Tile* right, int64_t count) {
  for (int64_t from = 0; from < count; from += DEPTH) {
    const int64_t some = count - from < DEPTH ? count - from : DEPTH;
    Products<TRANSPOSED>{left + from * stride, right + from, stride, some, from == 0}.add_to(sum);
  }
}

// Lanes `from` on of two vectors, in turns.
DEVICE Floats interleaved(Floats x, Floats y, int from) {
#if defined(__clang__)
  Floats result;
  UNROLL for (int l = 0; l < WIDTH; l++) result[l] = (l % 2 ? y : x)[from + l / 2];
  return result;
#else
  const Ints lanes = (Ints)lane_numbers();
  return __builtin_shuffle(x, y, from + (lanes >> 1) + (lanes & 1) * WIDTH);
#endif
}

static void transpose(Tile& to, const Tile& from) {
  for (int down = 0; down < VECTORS_IN_A_ROW; down++) {
    for (int across = 0; across < VECTORS_IN_A_ROW; across++) {
      Floats rows[WIDTH], next[WIDTH];
      UNROLL for (int r = 0; r < WIDTH; r++) rows[r] = from.at[down * WIDTH + r][across];
      UNROLL for (int round = 0; round < __builtin_ctz(WIDTH); round++) {
        UNROLL for (int r = 0; r < WIDTH; r++) {
          next[r] = interleaved(rows[r / 2], rows[r / 2 + WIDTH / 2], r % 2 * WIDTH / 2);
        }
        UNROLL for (int r = 0; r < WIDTH; r++) rows[r] = next[r];
      }
      UNROLL for (int r = 0; r < WIDTH; r++) to.at[across * WIDTH + r][down] = rows[r];
    }
  }
}

// Shares `count` tasks among at most `team` threads.
template <class Task> static void each_of(int64_t count, int64_t team, const Task& task) {
  in_parallel(count, count / (RUNS_PER_THREAD * team) + 1, team < count ? team : count,
              [&](int64_t begin, int64_t end) {
                for (int64_t number = begin; number < end; number++) task(number);
              });
}

// a + b x + c x^2, of a matrix.
struct Polynomial { float a, b, c; };

// `to = a + b left + c left^T right`, for a result that is symmetric. Half of it is computed and
// mirrored; on the diagonal too, or the iteration that uses this can diverge.
static void symmetric_product(Tiled to, Tiled left, Tiled right, int64_t team, Polynomial terms = {0, 0, 1}) {
  each_of(to.rows * (to.rows + 1) / 2, team, [&](int64_t number) {
    int64_t row = 0;
    while (number > row) number -= ++row;
    const int64_t column = number;
    Tile& sum = to.at(row, column);
    if (terms.c == 0) sum = {};
    else multiply<true>(sum, &left.at(0, row), 1, &right.at(0, column), left.rows);
    for (int r = 0; r < SIDE && (terms.b != 0 || terms.c != 1); r++) {
      for (int v = 0; v < VECTORS_IN_A_ROW; v++) {
        sum.at[r][v] = terms.c * sum.at[r][v] + terms.b * left.at(row, column).at[r][v];
      }
    }
    if (row != column) return transpose(to.at(column, row), sum);
    Tile mirrored;
    transpose(mirrored, sum);
    for (int r = 0; r < SIDE; r++) {
      for (int v = 0; v < VECTORS_IN_A_ROW; v++) sum.at[r][v] = 0.5f * (sum.at[r][v] + mirrored.at[r][v]);
      sum.row(r)[r] += terms.a;
    }
  });
}
