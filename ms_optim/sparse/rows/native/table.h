// What the stages of a row update are given. kernel.py describes the table.
struct Table {
  int64_t rows, width;
  char* arrays[ARRAYS];  // The weights, and then each slot's.
  int64_t row_bytes[ARRAYS];
  double* totals;  // The program's, if it has any. Each update adds to them.

  DEVICE char* row_of(int array, int64_t row) const { return arrays[array] + row * row_bytes[array]; }
};

struct Step {
  const double *inputs, *constants;

  template <class T> DEVICE T scalar(int number) const { return inputs[number]; }
  DEVICE const double* numbers() const { return constants; }
};

struct Gradient {
  const Repeats& repeats;

  DEVICE V load(int64_t i, int n) const { return summed(repeats, i, n); }
};

// One row.
struct Member {
  const Table& table;
  const Repeats& repeats;
  int64_t row;
  double sums[SUMS + 1];

  DEVICE int kernel() const { return 0; }
  DEVICE int64_t size() const { return table.width; }
  DEVICE int64_t begin() const { return 0; }
  DEVICE int64_t end() const { return table.width; }
  DEVICE double squares() const { return sum_of_squares(repeats); }
  DEVICE bool writes_numbers() const { return leads_team(); }
  DEVICE bool may_bypass_cache(const float*) const { return false; }

  DEVICE Gradient gradient() const { return {repeats}; }
  template <class T> DEVICE T* weights() const { return (T*)table.row_of(0, row); }
  template <class T> DEVICE T* elements(int slot) const { return (T*)table.row_of(1 + slot, row); }
  template <class T> DEVICE T* number(int slot) const { return elements<T>(slot); }

  DEVICE void finish_sum(int number, const Sum& sum) { sums[number] = sum_of_team(sum); }
  DEVICE double sum(int number) const { return sums[number]; }
};

// Generated: they call the stages.
DEVICE void compute_step(const Step& c, double* S);
DEVICE void update_member(Member& t, const double* S, double* T);

DEVICE void update_row(const Table& table, const double* S, int64_t row, const Repeats& repeats,
                       double* totals) {
  Member t = {table, repeats, row, {}};
  double T[TENSOR_VALUES + 1];
  update_member(t, S, T);
  for (int k = 0; k < TOTALS; k++) totals[k] += T[k];
}
