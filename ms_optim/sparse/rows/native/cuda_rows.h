// Updates the rows of a grouped batch. kernel.py mirrors the argument.
#define SPAN(...) t.begin(), t.end()

struct Update {
  Groups groups;
  Table table;
  const double* on_device[INPUTS + 1];
  double values[INPUTS + 1];  // Of the inputs that are not on the device.
  double constants[CONSTANTS + 1];
};

KERNEL update_rows(const Update a) {
  __shared__ double S[STEP_VALUES + 1];
  if (threadIdx.x == 0) {
    double inputs[INPUTS + 1];
    UNROLL for (int i = 0; i < INPUTS; i++) inputs[i] = a.on_device[i] ? *a.on_device[i] : a.values[i];
    compute_step({inputs, a.constants}, S);
  }
  __syncthreads();
  double totals[TOTALS + 1] = {};
  a.groups.for_rows([&](int64_t row, const Repeats& repeats) {
    update_row(a.table, S, row, repeats, totals);
  });
  for (int k = 0; k < TOTALS; k++) {
    if (threadIdx.x % WARP == 0 && totals[k] != 0) atomicAdd(a.table.totals + k, totals[k]);
  }
}
