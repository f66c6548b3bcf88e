// Values with one number for each line of a tensor, such as a row; see language/axes.py.
// A set of axes is a mask of bits.

// For a GPU, each pass has three copies of its loop, and copies of these would take seconds to compile.
#ifdef __CUDACC_RTC__
#define LARGE __device__ __noinline__
#else
#define LARGE inline
#endif

// A tensor as (outer, length, inner), where `length` is along `axes`, and the axes `gone` count as 1.
struct Fold {
  int64_t outer = 1, length = 1, inner = 1;
  // The run of elements that was met last. They are all of line `first` if `inner` is 1, and
  // otherwise of the lines from `first` on; `left` more runs have the same lines.
  mutable int64_t begin = 0, end = -1, first = 0, left = 0;

  DEVICE Fold(const Member& t, uint32_t axes, uint32_t gone) { *this = Fold(t.shape(), axes, gone); }
  LARGE Fold(const int64_t* shape, uint32_t axes, uint32_t gone) {
    for (int axis = 0; axis < shape[0]; axis++) {
      int64_t side = gone >> axis & 1 ? 1 : shape[1 + axis];
      if (axes >> axis & 1) length *= side;
      else if (axes >> axis) outer *= side;
      else inner *= side;
    }
  }
  DEVICE int64_t lines() const { return outer * inner; }
  DEVICE int64_t span() const { return length * inner; }

  // Moves to the run that has element `i`, and tells whether it has `n` elements from there.
  DEVICE bool holds(int64_t i, int n) const {
    const int64_t run = inner == 1 ? length : inner, repeats = inner == 1 ? 1 : length;
    if (i == end) {  // The next run needs no division.
      begin = end, end += run;
      if (!left--) first += inner, left = repeats - 1;
    } else if (i < begin || i > end) {
      int64_t number = i / run, position = number / repeats;
      begin = number * run, end = begin + run;
      first = position * inner, left = (position + 1) * repeats - 1 - number;
    }
    return i + n <= end;
  }
  DEVICE int64_t line(int64_t i) const {
    holds(i, 1);
    return inner == 1 ? first : first + i - begin;
  }
};

struct Lanes { float at[LANES]; };

// A tensor in a pass over its lines, which takes them in the chunks that its elements have.
struct Lines : Member {
  int64_t count;
  DEVICE int64_t end() const { return Member::end() < count ? Member::end() : count; }
  template <class T> DEVICE T* elements(int slot) const { return buffer<T>(slot) + t.position * count; }
};
#define LINES(t) [&](const Lines& t) __attribute__((always_inline))
template <class Pass> DEVICE void on_lines(const Member& t, uint32_t axes, Pass pass) {
  const Lines lines = {t, Fold(t, axes, 0).lines()};
  if (t.begin() < lines.count) pass(lines);
}

// Gives each element the number of its line.
template <class T> struct Spread {
  Fold fold;
  const T* lines;

  DEVICE Spread(const Member& t, Fold fold, const T* buffer)
      : fold(fold), lines(buffer + t.t.position * fold.lines()) {}
  DEVICE T one(int64_t i) const { return lines[fold.line(i)]; }
  DEVICE V load(int64_t i, int n) const {
    if (n > 0 && fold.holds(i, n)) {
      return fold.inner == 1 ? spread(one(i)) : ::load(lines + fold.line(i), n);
    }
    return Spread(*this).one_by_one(i, n);
  }
  LARGE V one_by_one(int64_t i, int n) const {
    Lanes lanes = {};
    for (int l = 0; l < n; l++) lanes.at[l] = one(i + l);
    return bits_as<V>(lanes);
  }
};

// The chunks' sums of each line. Chunk `c` keeps line `l` at `l + c * inner`, so that two chunks
// that share a line never meet. tables.py makes the chunks long enough for that to take little room.
template <class T> struct PartialSums {
  Fold fold;
  T* sums;
  int64_t chunk_length;

  DEVICE PartialSums(const Member& t, Fold fold, T* buffer)
      : fold(fold),
        sums(buffer + t.t.position * (fold.outer + t.t.chunks - 1) * fold.inner),
        chunk_length(t.c.chunk(t.t.first_chunk).end) {}

  // Adds up `n` lines' sums, in the order of the chunks.
  LARGE void add_up(int64_t line, int n, double* totals) const {
    const int64_t inner = fold.inner, span = fold.span();
    for (int done = 0; done < n;) {
      int64_t position = (line + done) / inner;
      int64_t from = position * span / chunk_length, to = ((position + 1) * span - 1) / chunk_length;
      int64_t alike = (from == to ? (to + 1) * chunk_length / span : position + 1) * inner - line;
      int stop = alike < n ? (int)alike : n;
      for (int64_t chunk = from; chunk <= to; chunk++) {
        for (int l = done; l < stop; l++) totals[l] += sums[line + l + chunk * inner];
      }
      done = stop;
    }
  }
  DEVICE double one(int64_t line) const {
    double total = 0;
    add_up(line, 1, &total);
    return total;
  }
  DEVICE V load(int64_t line, int n) const {
    double totals[LANES] = {};
    add_up(line, n, totals);
    Lanes lanes;
    UNROLL for (int l = 0; l < LANES; l++) lanes.at[l] = (float)totals[l];
    return bits_as<V>(lanes);
  }
};

// One chunk's share of them. Each device derives its `AxisSum`, which adds to it.
template <class T> struct ChunkSums {
  Fold fold;
  T* sums;
  int64_t end;

  // Each of `team` threads clears some of the share.
  template <class Part> DEVICE ChunkSums(const Part& t, PartialSums<T> all, int own, int team)
      : fold(all.fold), sums(all.sums + (t.chunk - t.t.first_chunk) * fold.inner), end(t.end()) {
    int64_t from = t.begin() / fold.span(), to = (end - 1) / fold.span() + 1;
    for (int64_t line = from * fold.inner + own; line < to * fold.inner; line += team) sums[line] = 0;
  }
};
