// Sums over the positions in a batch that name one row.

// In float64, where a sum of float32 values hardly ever rounds: their order does not matter.
DEVICE Parts<Doubles> wide_sum(const Repeats& repeats, int64_t i, int n) {
  Parts<Doubles> sums = repeats.unlisted(i, n);
  for (int32_t position = repeats.first; position != NONE; position = repeats.after(position)) {
    V x = repeats.at(position, i, n);
    UNROLL for (int k = 0; k < PARTS; k++) sums.part[k] += CONVERT(x.part[k], Doubles);
  }
  return sums;
}

DEVICE V summed(const Repeats& repeats, int64_t i, int n) {
  if (repeats.after(repeats.first) == NONE) return repeats.at(repeats.first, i, n);
  Parts<Doubles> sums = wide_sum(repeats, i, n);
  EACH_PART(V, CONVERT(sums.part[k], Floats));
}

// The squares of all of a row's gradients, before its repeats are summed.
DEVICE double sum_of_squares(const Repeats& repeats) {
  Sum sum;
  for (int32_t position = repeats.first; position != NONE; position = repeats.after(position)) {
    for_elements(0, repeats.width, ELEMENTS(i, n) {
      V x = repeats.at(position, i, n);
      sum.add(x, x, n);
    });
  }
  return sum_of_team(sum) + repeats.unlisted_squares();
}
