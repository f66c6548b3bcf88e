// Checks a tuple of MindSpore tensors and collects their addresses, without a Python call for each.
// `Accessors` mirrors TENSOR_ACCESSORS in _mindspore.py, and `Role` the numbers in inspector.py.
#include <stdint.h>

#include <memory>
#include <vector>

#ifndef __GLIBCXX__
#error "MindSpore's accessors return libstdc++'s types"
#endif

typedef std::shared_ptr<void> Shared;

struct Accessors {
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
};

enum Role { BUFFER, WEIGHT, GRADIENT };
constexpr int FLOAT_DTYPES = 3, BATCH = 16;

// Each dtype is one object, so its address identifies it.
extern "C" void* DtypeOf(const Accessors* get, void* tensor) {
  return get->dtype(get->tensor_of(tensor).get()).get();
}

struct Inspection {
  const Accessors* get;
  void* const* dtypes;
  int device;
  const int64_t* expected;  // For each tensor: its role, an index into `dtypes`, its rank and shape.
  void** addresses;
  int8_t* kinds;

  bool accepts(const void* tensor) {
    int64_t role = *expected++, wanted = *expected++, rank = *expected++, elements = 1;
    if (get->is_view(tensor) || (role == WEIGHT && !get->is_trainable(tensor))) return false;

    const void* dtype = get->dtype(tensor).get();
    int8_t& kind = *kinds++ = 0;
    for (int k = 0; k < FLOAT_DTYPES; k++) {
      if (dtype == dtypes[k]) kind = k + 1;
    }
    if (role == GRADIENT ? !kind : dtype != dtypes[wanted]) return false;

    const std::vector<int64_t>& shape = get->shape(tensor);
    if ((int64_t)shape.size() != rank) return false;
    for (int64_t length : shape) {
      if (length != *expected++) return false;
      elements *= length;
    }

    const void* memory = get->memory(tensor).get();
    void* address = *addresses++ = memory ? get->address(memory) : nullptr;
    return !elements || (address && get->device(memory) == device);
  }

  // A step pushes these objects out of the cache, and the accessors' locks keep the processor from
  // looking ahead. So each link from object to memory is fetched for a whole batch before its use.
  bool accepts_all(void* tuple, int count) {
    for (int done = 0; done < count; done += BATCH) {
      int size = count - done < BATCH ? count - done : BATCH;
      void* objects[BATCH];
      Shared tensors[BATCH];
      for (int i = 0; i < size; i++) fetch(objects[i] = get->tuple_item(tuple, done + i), 3);
      for (int i = 0; i < size; i++) {
        if (!get->is_tensor(objects[i]) || !(tensors[i] = get->tensor_of(objects[i]))) return false;
        fetch(tensors[i].get(), 6);
      }
      for (int i = 0; i < size; i++) {
        fetch(get->shape(tensors[i].get()).data(), 1);
        fetch(get->memory(tensors[i].get()).get(), 4);
      }
      for (int i = 0; i < size; i++) {
        if (!accepts(tensors[i].get())) return false;
      }
    }
    return true;
  }

  static void fetch(const void* object, int lines) {
    for (int line = 0; line < lines; line++) __builtin_prefetch((const char*)object + 64 * line);
  }
};

// Whether all of both tuples are as expected, contiguous, and in memory on `device`.
extern "C" bool Inspect(const Accessors* get, void* const* dtypes, int device,
                        const int64_t* expected, void** addresses, int8_t* kinds, void* fixed,
                        int fixed_count, void* gradients, int gradient_count) {
  Inspection inspection = {get, dtypes, device, expected, addresses, kinds};
  return inspection.accepts_all(fixed, fixed_count) &&
         inspection.accepts_all(gradients, gradient_count);
}
