// Keeps lookups' gradient rows on the device, and groups them. It does what mailbox.py does on the
// host; device_mailbox.py and grouping.py mirror the arguments.
enum Cause { SOUND, BAD_ID, DENSE_OPTIMIZER, TOO_MANY, GONE, EDITED };

// In host memory, where Python finds it later.
struct Fault {
  volatile int64_t cause, id;

  DEVICE void report(Cause found, int64_t wrong = 0) {
    id = wrong;
    __threadfence_system();
    cause = found;
  }
};

struct Letter {
  Batch batch;  // An id of -1 is to be left out.
  int64_t serial, posted_at, start;
  volatile int64_t* done;  // In host memory. Once it is set, Python may reuse the letter's memory.
  Letter* next;
  float scale;
};

struct Slots {
  Letter* letters[TICKETS];
  int64_t spoiled[TICKETS];  // The serial of a letter that must not be applied.
  int32_t blocks_done, has_nonfinite;  // Of the post that is running.
};

// The letters of one optimizer's accumulation window.
struct Window {
  Letter *open, *due;
};

struct Lookup {
  Batch batch;
  int64_t rows, width;
  Fault* fault;

  // A warp for each position. It is given -1 for an id that is no row of the table.
  template <class Body> DEVICE void for_positions(Body body) const {
    for (int64_t k = thread_number() / WARP; k < batch.count; k += thread_count() / WARP) {
      int64_t id = batch.id(k);
      bool is_row = id >= 0 && id < rows;
      if (!is_row && threadIdx.x % WARP == 0) fault->report(BAD_ID, id);
      body(k, is_row ? id : -1);
    }
  }
};

struct Gather : Lookup {
  const float* table;
  float* result;
};

KERNEL gather(const Gather a) {
  a.for_positions([&](int64_t k, int64_t id) {
    for_elements(0, a.width, ELEMENTS(i, n) {
      store(a.result + k * a.width + i, n, id < 0 ? spread(0.0f) : load(a.table + id * a.width + i, n));
    });
  });
}

struct Post : Lookup {
  Slots* slots;
  Letter* letter;
  int64_t *ids, *done;
  float* gradients;
  int64_t slot, serial, posted_at, padding;
  const float* handle;
  float* ticket;
};

KERNEL post(const Post a) {
  if (thread_number() == 0) {
    if (Letter* unclaimed = a.slots->letters[a.slot]) *unclaimed->done = 1;
    *a.letter = {{a.ids, 8, a.gradients, a.batch.count}, a.serial, a.posted_at, 0, a.done};
    a.slots->letters[a.slot] = a.letter;
    if (!(fabs(a.handle[SLOTS]) < MOVED)) a.fault->report(DENSE_OPTIMIZER), a.slots->spoiled[a.slot] = a.serial;
  }
  for (int64_t slot = thread_number(); slot < SLOTS; slot += thread_count()) {
    a.ticket[slot] = slot == a.slot ? VALUE : 0;
  }
  bool is_finite = true;
  a.for_positions([&](int64_t k, int64_t id) {
    if (id < 0) a.slots->spoiled[a.slot] = a.serial;
    a.ids[k] = id == a.padding ? -1 : id;
    for_elements(0, a.width, ELEMENTS(i, n) {
      V x = load(a.batch.gradients + k * a.width + i, n);
      store(a.gradients + k * a.width + i, n, x);
      UNROLL for (int p = 0; p < PARTS; p++) is_finite &= p >= n || id == a.padding || isfinite(x.part[p]);
    });
  });
  if (!is_finite) atomicExch(&a.slots->has_nonfinite, 1), __threadfence();
  __syncthreads();
  // The last block to finish knows of all rows.
  if (threadIdx.x || atomicAdd(&a.slots->blocks_done, 1) + 1 < gridDim.x) return;
  a.slots->blocks_done = 0;
  a.ticket[SLOTS] = atomicExch(&a.slots->has_nonfinite, 0) ? __int_as_float(0x7fc00000) : -VALUE / CHECK_SHARE;
}

struct Receive {
  Groups groups;
  Slots* slots;
  Window* window;
  Fault* fault;
  const float* tickets;
  const int32_t* calls;  // Of this accumulation window so far; null without accumulation.
  int32_t* veto;
  double* squares;  // Of the summed rows, for the step's norm.
  int64_t accumulate, collections, is_crowded;
};

DEVICE void finish(Letter* letter) {
  for (; letter; letter = letter->next) *letter->done = 1;
}

DEVICE bool is_meant(double factor) {
  double size = fabs(factor);
  bool is_power_of_two = isfinite(size) && !(__double_as_longlong(size) << 12);
  return (1 / LARGEST_FACTOR <= size && size <= LARGEST_FACTOR) || is_power_of_two;
}

// One block. It moves the letters that the tickets claim into the window.
KERNEL collect(const Receive a) {
  __shared__ int claims, has_nan, has_odd;
  __shared__ double sum, magnitude;
  Window& window = *a.window;
  int calls = a.calls ? *a.calls : 0;
  if (threadIdx.x == 0) {
    claims = has_nan = has_odd = 0;
    sum = magnitude = 0;
    if (!calls) finish(window.open), window.open = nullptr;
  }
  __syncthreads();
  for (int slot = threadIdx.x; slot < SLOTS; slot += THREADS) {
    if (a.tickets[slot] == 0) continue;
    double factor = a.tickets[slot] / VALUE;
    atomicAdd(&claims, 1), atomicAdd(&sum, factor), atomicAdd(&magnitude, fabs(factor));
    if (factor != factor) has_nan = 1;
    if (!is_meant(factor)) has_odd = 1;
  }
  __syncthreads();
  double excess = fabs(sum + a.tickets[SLOTS] / VALUE * CHECK_SHARE);
  bool signs_differ = (__double_as_longlong(a.tickets[0]) ^ __double_as_longlong(a.tickets[SLOTS])) < 0;
  bool is_edited = has_odd || (!claims && signs_differ) || excess > CHECK_TOLERANCE * magnitude;
  for (int slot = threadIdx.x; slot < SLOTS; slot += THREADS) {
    Letter* letter = a.slots->letters[slot];
    bool is_claimed = a.tickets[slot] != 0;
    Cause cause = has_nan                           ? SOUND  // Zeros that were scaled by inf claim nothing.
                  : is_edited                       ? EDITED
                  : claims == SLOTS && a.is_crowded ? TOO_MANY
                  : is_claimed && !letter           ? GONE
                                                    : SOUND;
    if (cause) a.fault->report(cause), *a.veto = 1;
    if (!letter || !(is_claimed || a.collections + 1 - letter->posted_at >= PATIENCE)) continue;
    a.slots->letters[slot] = nullptr;
    if (!is_claimed) {
      *letter->done = 1;
      continue;
    }
    if (a.slots->spoiled[slot] == letter->serial) *a.veto = 1;
    letter->scale = a.tickets[slot] / VALUE;
    letter->next = (Letter*)atomicExch((uint64_t*)&window.open, (uint64_t)letter);
  }
  __syncthreads();
  if (threadIdx.x) return;
  *a.squares = 0;
  window.due = nullptr;
  if (calls + 1 < a.accumulate) return;
  window.due = *(Letter* volatile*)&window.open;
  window.open = nullptr;
  int64_t start = 0;
  for (Letter* letter = window.due; letter; letter = letter->next) {
    letter->start = start;
    start += letter->batch.count;
  }
  finish(window.due);  // Python looks only once it has queued this step's update.
}

DEVICE void add_repeat(const Groups& groups, int32_t bucket, int32_t position) {
  Bucket& row = groups.buckets[bucket];
  int32_t earlier = atomicAdd(&row.repeats, 1) + 1;
  if (earlier < MOST_LISTED) groups.entries[position].next = atomicExch(&row.head, position + 1) - 1;
  else groups.surplus[atomicAdd(&groups.totals->surplus, 1)] = {position, bucket};
  if (earlier == MOST_LISTED) row.tally = atomicAdd(&groups.totals->tallies, 1) + 1;
}

// A bucket holds the head of one row's list. It never passes from one row to another.
DEVICE void link(const Groups& groups, const Batch& batch, int64_t start, float scale) {
  for (int64_t k = thread_number(); k < batch.count; k += thread_count()) {
    int64_t id = batch.id(k), mask = ((int64_t)1 << groups.bits) - 1;
    if (id < 0) continue;
    int32_t position = start + k;
    groups.entries[position] = {id, batch.gradients + k * groups.width, scale, NONE};
    __threadfence();  // Whoever finds this position in a bucket reads its id.
    for (int64_t bucket = first_bucket(id, groups.bits);; bucket = (bucket + 1) & mask) {
      int32_t head = atomicCAS(&groups.buckets[bucket].head, 0, position + 1) - 1;
      if (head == NONE) {
        groups.used[atomicAdd(&groups.totals->distinct, 1)] = bucket;
        break;
      }
      if (*(volatile int64_t*)&groups.entries[head].id == id) {
        add_repeat(groups, bucket, position);
        break;
      }
    }
  }
}

struct LinkBatch {
  Groups groups;
  Batch batch;
};

KERNEL link_batch(const LinkBatch a) { link(a.groups, a.batch, 0, 1); }

KERNEL link_window(const Receive a) {
  for (const Letter* letter = a.window->due; letter; letter = letter->next) {
    link(a.groups, letter->batch, letter->start, letter->scale);
  }
}

KERNEL tally_surplus(const Groups groups) {
  for (int64_t k = thread_number() / WARP; k < groups.totals->surplus; k += thread_count() / WARP) {
    Entry entry = groups.entries[groups.surplus[k].position];
    double* tally = groups.tally_of(groups.buckets[groups.surplus[k].bucket]);
    Sum squares;
    for_elements(0, groups.width, ELEMENTS(i, n) {
      V x = entry.at(i, n);
      squares.add(x, x, n);
      UNROLL for (int p = 0; p < PARTS; p++) {
        if (p < n) atomicAdd(tally + i + p, (double)x.part[p]);
      }
    });
    double total = sum_of_team(squares);
    if (leads_team()) atomicAdd(tally + groups.width, total);
  }
}

KERNEL add_squares(const Receive a) {
  double own = 0;
  a.groups.for_rows([&](int64_t, const Repeats& repeats) {
    for_elements(0, repeats.width, ELEMENTS(i, n) {
      Parts<Doubles> sums = wide_sum(repeats, i, n);
      UNROLL for (int k = 0; k < PARTS; k++) own += k < n ? sums.part[k] * sums.part[k] : 0;
    });
  });
  own = sum_of_warp(own);
  if (threadIdx.x % WARP == 0 && own != 0) atomicAdd(a.squares, own);
}
