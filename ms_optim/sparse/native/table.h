// The arrays of a table, which kernel.py describes.
struct Table {
  int64_t rows, width;
  char* arrays[ARRAYS];
  int64_t row_bytes[ARRAYS];

  DEVICE char* row_of(int array, int64_t row) const { return arrays[array] + row * row_bytes[array]; }
};
