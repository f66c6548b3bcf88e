// Reads MindSpore's tensors without a Python call for each.
// `Accessors` mirrors TENSOR_ACCESSORS in _mindspore.py, and `Role` the one in launcher.py.
#include <stdint.h>
#include <string.h>

#include <memory>
#include <vector>

typedef std::shared_ptr<void> Shared;

static struct Accessors {
  void* (*tuple_item)(void* tuple, intptr_t index);
  bool (*is_tensor)(void* const& object);
  Shared (*tensor_of)(void* const& object);
  Shared (*dtype)(const void* tensor);
  const std::vector<int64_t>& (*shape)(const void* tensor);
  bool (*is_view)(const void* tensor);
  bool (*is_trainable)(const void* tensor);
  const Shared& (*memory)(const void* tensor);
  int (*device)(const void* memory);
  void* (*address)(const void* memory);
  const Shared& (*allocation)(const void* memory);
  void (*set_allocation)(void* memory, const Shared& allocation);
} get;

// In the order of `DTYPES` in memory.py.
static const char* const DTYPE_NAMES[] = {"float32", "float16", "bfloat16", "float64", "int8",
                                          "uint8",   "int16",   "int32",    "int64"};
constexpr int DTYPES = sizeof DTYPE_NAMES / sizeof *DTYPE_NAMES, FLOAT_DTYPES = 4, FLOAT64 = 3, BATCH = 16;
static const void* dtype_objects[DTYPES];  // Each dtype is one object.

// `samples` has a tensor of each dtype.
extern "C" int Connect(const Accessors* accessors, void* samples) {
#ifdef __GLIBCXX__  // The accessors return libstdc++'s types.
  get = *accessors;
  for (int k = 0; k < DTYPES; k++) {
    dtype_objects[k] = get.dtype(get.tensor_of(get.tuple_item(samples, k)).get()).get();
  }
#endif
  return get.tensor_of != nullptr;
}

extern "C" void Lend(void* lender, void* borrower) {
  const Shared& allocation = get.allocation(get.memory(get.tensor_of(lender).get()).get());
  get.set_allocation(get.memory(get.tensor_of(borrower).get()).get(), allocation);
}

// Whether another tensor, such as the result of `stop_gradient`, has this one's memory.
extern "C" bool IsShared(void* object) {
  const Shared& memory = get.memory(get.tensor_of(object).get());
  return memory && (memory.use_count() > 1 || get.allocation(memory.get()).use_count() > 1);
}

// Both give DTYPES for any other.
static int dtype_of(const void* tensor) {
  const void* object = get.dtype(tensor).get();
  int k = 0;
  while (k < DTYPES && dtype_objects[k] != object) k++;
  return k;
}
static int dtype_named(const char* name) {
  int k = 0;
  while (k < DTYPES && strcmp(DTYPE_NAMES[k], name)) k++;
  return k;
}

// A `Kind` of basics.h.
static int8_t kind_of(int dtype) { return dtype < FLOAT_DTYPES ? dtype + 1 : 0; }

static int64_t elements(const int64_t* shape, int64_t rank) {
  int64_t count = 1;
  while (rank--) count *= shape[rank];
  return count;
}

enum Role { BUFFER, WEIGHT, GRADIENT };

// One row of a table of them. Its shape follows it.
struct Expected {
  int64_t role, dtype, rank;

  const int64_t* shape() const { return &rank + 1; }
  const Expected* next() const { return (const Expected*)(shape() + rank); }
  bool has_dtype(int found) const {
    return found == dtype || (role == GRADIENT && found < FLOAT64);
  }
  bool has_size(const int64_t* found, int64_t found_rank) const {
    return elements(found, found_rank) == elements(shape(), rank);
  }
  bool has_shape(const std::vector<int64_t>& found) const {
    if (role == BUFFER) return has_size(found.data(), found.size());
    bool same = (int64_t)found.size() == rank;
    for (int64_t axis = 0; same && axis < rank; axis++) same = found[axis] == shape()[axis];
    return same;
  }
};

static void fetch(const void* object, int lines) {
  for (int line = 0; line < lines; line++) __builtin_prefetch((const char*)object + 64 * line);
}

struct Inspection {
  int64_t device;
  const Expected* expected;
  void** addresses;
  int8_t* kinds;

  bool accepts(const void* tensor) {
    const Expected& wanted = *expected;
    expected = expected->next();
    if (get.is_view(tensor) || (wanted.role == WEIGHT && !get.is_trainable(tensor))) return false;
    int dtype = dtype_of(tensor);
    *kinds++ = kind_of(dtype);
    if (!wanted.has_dtype(dtype) || !wanted.has_shape(get.shape(tensor))) return false;
    const void* memory = get.memory(tensor).get();
    void* address = *addresses++ = memory ? get.address(memory) : nullptr;
    return (address && get.device(memory) == device) || !elements(wanted.shape(), wanted.rank);
  }

  // A step pushes these objects out of the cache, and the accessors' locks keep the processor from
  // looking ahead. So each link from object to memory is fetched for a whole batch before its use.
  bool accepts_all(void* tuple, int count) {
    for (int done = 0; done < count; done += BATCH) {
      int size = count - done < BATCH ? count - done : BATCH;
      void* objects[BATCH];
      Shared tensors[BATCH];
      for (int i = 0; i < size; i++) fetch(objects[i] = get.tuple_item(tuple, done + i), 3);
      for (int i = 0; i < size; i++) {
        if (!get.is_tensor(objects[i]) || !(tensors[i] = get.tensor_of(objects[i]))) return false;
        fetch(tensors[i].get(), 6);
      }
      for (int i = 0; i < size; i++) {
        fetch(get.shape(tensors[i].get()).data(), 1);
        fetch(get.memory(tensors[i].get()).get(), 4);
      }
      for (int i = 0; i < size; i++) {
        if (!accepts(tensors[i].get())) return false;
      }
    }
    return true;
  }
};
