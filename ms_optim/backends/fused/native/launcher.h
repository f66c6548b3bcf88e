// Checks a launch's inputs and runs it. It needs no CUDA header. launcher.py mirrors its structs.
#include <pthread.h>
#include <stdio.h>

#include <string>

struct Driver {
  int (*push)(void* context);
  int (*pop)(void** context);
  int (*launch)(void* function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                unsigned shared_bytes, void* stream, void** arguments, void** extra);
  int (*wait)();
  int (*allocate)(void** address, size_t bytes);
  int (*copy)(void* to, const void* from, size_t bytes);
  int (*release)(void* address);
  void* context;
};

struct Kernel {
  void* function;
  int64_t blocks;
};

struct Description {
  int64_t key[2], inputs, fixed, device, kernel_count, chunks;
  void (*on_cpu)(void** data, const int8_t* kinds, int64_t chunks);
  const Expected* expected;
  const char* const* names;
  const Kernel* kernels;  // The first only receives addresses. The second receives the last ones.
  const Driver* driver;
  int (*in_python)(int count, void** data, int* ranks, int64_t** shapes, const char** dtypes,
                   void* stream, char* message);
};

struct Watched {
  std::weak_ptr<void> tensor;
  const void* address;
};

struct Plan : Description {
  Plan* next;
  std::string refusal;  // Unless empty, the error of any graph that launches it.
  Watched* watched;  // The fixed inputs, if MindSpore's tensors can be read.
};

static Plan* plans;
static pthread_mutex_t plans_lock = PTHREAD_MUTEX_INITIALIZER;

extern "C" Plan* Describe(const Description* description) {
  pthread_mutex_lock(&plans_lock);
  Plan* plan = plans = new Plan{*description, plans, "", nullptr};
  pthread_mutex_unlock(&plans_lock);
  return plan;
}

extern "C" void Watch(Plan* plan, void* fixed) {
  if (!get.tensor_of) return;
  plan->watched = new Watched[plan->fixed];
  for (int i = 0; i < plan->fixed; i++) {
    Shared tensor = get.tensor_of(get.tuple_item(fixed, i));
    plan->watched[i] = {tensor, tensor.get()};
  }
}

extern "C" void RefuseGraphs(Plan* plan, const char* reason) { plan->refusal = reason; }

extern "C" void Forget(Plan* plan) {
  pthread_mutex_lock(&plans_lock);
  Plan** link = &plans;
  while (*link != plan) link = &(*link)->next;
  *link = plan->next;
  pthread_mutex_unlock(&plans_lock);
  delete[] plan->watched;
  delete plan;
}

// Whether all of both tuples are as expected, contiguous, and in memory on the device.
extern "C" bool Inspect(const Plan* plan, void** addresses, int8_t* kinds, void* fixed,
                        void* gradients) {
  Inspection inspection = {plan->device, plan->expected, addresses, kinds};
  return inspection.accepts_all(fixed, plan->fixed) &&
         inspection.accepts_all(gradients, plan->inputs - plan->fixed);
}

// These mirror call.h and cuda_launch.h.
constexpr int THREADS = 256, ADDRESSES = 4, MOST_SENT = 440;
struct Call {
  void** data;
  int8_t* kinds;
};
struct Sent {
  int32_t first, count;
  void* data[MOST_SENT];
  int8_t kinds[MOST_SENT];
};

// Addresses travel as kernel arguments, at most 4 KB at a time: a copy could wait for the stream.
static int queue(const Plan& plan, void** data, const int8_t* kinds, void* stream) {
  Call call = {(void**)data[ADDRESSES], (int8_t*)((void**)data[ADDRESSES] + plan.inputs)};
  Sent sent;
  void* arguments[] = {&call, &sent};
  auto launch = [&](const Kernel& kernel) {
    return plan.driver->launch(kernel.function, kernel.blocks, 1, 1, THREADS, 1, 1, 0, stream,
                               arguments, nullptr);
  };
  for (sent.first = 0; sent.first < plan.inputs; sent.first += MOST_SENT) {
    bool is_last = plan.inputs - sent.first <= MOST_SENT;
    sent.count = is_last ? plan.inputs - sent.first : MOST_SENT;
    memcpy(sent.data, data + sent.first, sent.count * sizeof(void*));
    memcpy(sent.kinds, kinds + sent.first, sent.count);
    if (int status = launch(plan.kernels[is_last])) return status;
  }
  sent.count = 0;
  for (int k = 2; k < plan.kernel_count; k++) {
    if (int status = launch(plan.kernels[k])) return status;
  }
  return 0;
}

// Both take gradients that alias from copies, or they would be read after their memory's update.
static void run_on_cpu(const Plan& plan, void** data, const int8_t* kinds) {
  std::vector<std::vector<char>> copies;
  for (Alias alias : aliases(plan.expected, plan.fixed, plan.inputs, data, kinds)) {
    copies.emplace_back((char*)data[alias.input], (char*)data[alias.input] + alias.bytes);
    data[alias.input] = copies.back().data();
  }
  plan.on_cpu(data, kinds, plan.chunks);
}

static int run_on_gpu(const Plan& plan, void** data, const int8_t* kinds, void* stream) {
  const Driver& cuda = *plan.driver;
  std::vector<void*> copies;
  int status = 0;
  for (Alias alias : aliases(plan.expected, plan.fixed, plan.inputs, data, kinds)) {
    void* copy;
    if ((status = cuda.wait()) || (status = cuda.allocate(&copy, alias.bytes))) break;
    copies.push_back(copy);
    if ((status = cuda.copy(copy, data[alias.input], alias.bytes)) || (status = cuda.wait())) break;
    data[alias.input] = copy;
  }
  if (!status) status = queue(plan, data, kinds, stream);
  for (void* copy : copies) cuda.wait(), cuda.release(copy);
  return status;
}

// Gives CUDA's error, or 0.
extern "C" int Run(const Plan* plan, void* const* given, const int8_t* kinds, void* stream) {
  std::vector<void*> data(given, given + plan->inputs);
  if (plan->on_cpu) run_on_cpu(*plan, data.data(), kinds);
  if (!plan->kernel_count) return 0;
  if (int status = plan->driver->push(plan->driver->context)) return status;
  int status = run_on_gpu(*plan, data.data(), kinds, stream);
  void* context;
  plan->driver->pop(&context);
  return status;
}

// MindSpore turns it into a RuntimeError.
struct Refusal : std::exception {
  char message[1024];
  template <class... Values> explicit Refusal(const char* format, Values... values) {
    snprintf(message, sizeof message, format, values...);
  }
  const char* what() const noexcept override { return message; }
};

static Refusal misfit(const char* name, const Expected& wanted, int dtype, int64_t count) {
  return Refusal("%s was %s with %lld elements when the optimizer was built, and is now %s with %lld",
                 name, DTYPE_NAMES[wanted.dtype], (long long)elements(wanted.shape(), wanted.rank),
                 dtype < DTYPES ? DTYPE_NAMES[dtype] : "of another dtype", (long long)count);
}

// A graph gives the shapes that it was compiled for, even after a Parameter got other memory.
static void check_as_they_are_now(const Plan& plan) {
  const Expected* wanted = plan.expected;
  for (int i = 0; plan.watched && i < plan.fixed; i++, wanted = wanted->next()) {
    if (i + BATCH < plan.fixed) fetch(plan.watched[i + BATCH].address, 3);
    Shared tensor = plan.watched[i].tensor.lock();
    if (!tensor) continue;
    int dtype = dtype_of(tensor.get());
    const std::vector<int64_t>& shape = get.shape(tensor.get());
    if (!wanted->has_dtype(dtype) || !wanted->has_shape(shape)) {
      throw misfit(plan.names[i], *wanted, dtype, elements(shape.data(), shape.size()));
    }
  }
}

static const Plan& plan_of(const int64_t* key) {
  pthread_mutex_lock(&plans_lock);
  const Plan* plan = plans;
  while (plan && memcmp(plan->key, key, sizeof plan->key)) plan = plan->next;
  pthread_mutex_unlock(&plans_lock);
  if (!plan) {
    throw Refusal("this graph was compiled for an optimizer that this process lacks; %s",
                  "build the training step again");
  }
  if (!plan->refusal.empty()) throw Refusal("%s", plan->refusal.c_str());
  return *plan;
}

// What a graph calls. The first input is the plan's ticket.
extern "C" int Step(int count, void** data, int* ranks, int64_t** shapes, const char** dtypes,
                    void* stream, void*) {
  const Plan& plan = plan_of(shapes[0] + 1);
  count--, data++, ranks++, shapes++, dtypes++;
  if (count < plan.inputs) throw Refusal("a step got %d inputs, which is too few", count);
  check_as_they_are_now(plan);
  std::unique_ptr<int8_t[]> kinds(new int8_t[count]);
  const Expected* wanted = plan.expected;
  for (int i = 0; i < plan.inputs; i++, wanted = wanted->next()) {
    int dtype = dtype_named(dtypes[i]);
    kinds[i] = kind_of(dtype);
    if (wanted->role == GRADIENT && !strcmp(dtypes[i], "int32")) continue;  // There is none.
    if (!wanted->has_dtype(dtype) || !wanted->has_size(shapes[i], ranks[i])) {
      throw misfit(plan.names[i], *wanted, dtype, elements(shapes[i], ranks[i]));
    }
  }
  if (plan.in_python) {
    Refusal refusal("%s", "");
    if (plan.in_python(count, data, ranks, shapes, dtypes, stream, refusal.message)) throw refusal;
  } else if (int status = Run(&plan, data, kinds.get(), stream)) {
    throw Refusal("the fused step gave CUDA error %d", status);
  }
  return 0;
}
