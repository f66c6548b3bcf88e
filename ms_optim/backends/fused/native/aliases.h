// Finds gradients that lie in memory which the step writes, such as another parameter's.
#include <algorithm>

static const int DTYPE_BYTES[] = {4, 2, 2, 8, 1, 1, 2, 4, 8};  // In the order of DTYPE_NAMES.

struct Alias {
  int input;
  size_t bytes;
};

// The first `fixed` inputs are those that a step may write.
static std::vector<Alias> aliases(const Expected* wanted, int fixed, int inputs, void* const* data,
                                  const int8_t* kinds) {
  typedef std::pair<uintptr_t, uintptr_t> Span;
  static thread_local std::vector<Span> spans, last, sorted;  // Memory seldom moves.
  std::vector<Alias> found;
  spans.clear();
  for (int i = 0; i < fixed; i++, wanted = wanted->next()) {
    size_t bytes = elements(wanted->shape(), wanted->rank) * DTYPE_BYTES[wanted->dtype];
    if (bytes) spans.emplace_back((uintptr_t)data[i], (uintptr_t)data[i] + bytes);
  }
  if (spans != last) {
    sorted = last = spans;
    std::sort(sorted.begin(), sorted.end());
  }
  for (int i = fixed; i < inputs; i++, wanted = wanted->next()) {
    if (wanted->role != GRADIENT || !kinds[i]) continue;
    size_t bytes = elements(wanted->shape(), wanted->rank) * DTYPE_BYTES[kinds[i] - 1];
    uintptr_t start = (uintptr_t)data[i];
    auto after = std::lower_bound(sorted.begin(), sorted.end(), Span(start + bytes, 0));
    if (bytes && after != sorted.begin() && after[-1].second > start) found.push_back({i, bytes});
  }
  return found;
}
