// How one thread adds a chunk's elements to the sums of their lines.
template <class T> struct AxisSum : ChunkSums<T> {
  using ChunkSums<T>::fold, ChunkSums<T>::sums;
  Sum row;  // Of the elements of line `open` since it was met.
  int64_t open = -1;

  template <class Part> DEVICE AxisSum(const Part& t, PartialSums<T> all) : ChunkSums<T>(t, all, 0, 1) {}

  DEVICE void add(int64_t i, int n, const T* terms) {
    for (int l = 0; l < n; l++) sums[fold.line(i + l)] += terms[l];
  }
  DEVICE void add(int64_t i, int n, const V& terms) {
    if (!fold.holds(i, n)) return add(i, n, bits_as<Lanes>(terms).at);
    const int64_t line = fold.line(i);
    if (fold.inner > 1) return store(sums + line, n, op_add(load(sums + line, n), terms));
    if (line != open) finish(), open = line;
    row.add(terms, spread(1.0f), n);
  }
  DEVICE void finish() {
    if (open >= 0) sums[open] += row.own();
    row = {};
  }
};
