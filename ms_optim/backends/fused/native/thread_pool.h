// Worker threads. OpenMP's hang in a forked child, and spin against MindSpore's own.
// The caller works too, so a worker that wakes late costs nothing.
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

struct Job {
  void (*run)(const void* context, int64_t begin, int64_t end);
  const void* context;
  int64_t count, grain, next;
  int seats, working;

  void drain() {
    for (int64_t begin; (begin = __atomic_fetch_add(&next, grain, __ATOMIC_RELAXED)) < count;) {
      run(context, begin, begin + grain < count ? begin + grain : count);
    }
  }
};

static struct Pool {
  pthread_mutex_t owner = PTHREAD_MUTEX_INITIALIZER, lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t posted = PTHREAD_COND_INITIALIZER;
  uint64_t generation = 0;
  Job* job = nullptr;
  int workers = 0;
} pool;

static int64_t nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ll + now.tv_nsec;
}

static void* work(void*) {
  constexpr int64_t GAP_BETWEEN_PASSES = 100000;
  for (uint64_t seen = 0;;) {
    for (int64_t until = nanoseconds() + GAP_BETWEEN_PASSES;
         __atomic_load_n(&pool.generation, __ATOMIC_RELAXED) == seen && nanoseconds() < until;) {
      sched_yield();
    }
    pthread_mutex_lock(&pool.lock);
    while (pool.generation == seen) pthread_cond_wait(&pool.posted, &pool.lock);
    seen = pool.generation;
    Job* job = pool.job && pool.job->seats-- > 0 ? pool.job : nullptr;
    if (job) __atomic_fetch_add(&job->working, 1, __ATOMIC_RELAXED);
    pthread_mutex_unlock(&pool.lock);
    if (job) {
      job->drain();
      __atomic_fetch_sub(&job->working, 1, __ATOMIC_RELEASE);
    }
  }
  return nullptr;
}

static void hire(int wanted) {
  static int forgets_after_fork = pthread_atfork(nullptr, nullptr, [] { pool = Pool(); });
  (void)forgets_after_fork;
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);  // Signals are for Python's threads.
  for (pthread_t thread; pool.workers < wanted && !pthread_create(&thread, nullptr, work, nullptr);
       pool.workers++) {
    pthread_detach(thread);
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

static void post(Job* job) {
  pthread_mutex_lock(&pool.lock);
  pool.job = job;
  if (job) __atomic_fetch_add(&pool.generation, 1, __ATOMIC_RELAXED);
  pthread_mutex_unlock(&pool.lock);
}

extern "C" void ShareOut(Job* job) {
  if (job->seats < 1 || pthread_mutex_trylock(&pool.owner)) return job->drain();
  if (pool.workers < job->seats) hire(job->seats);
  post(job);
  pthread_cond_broadcast(&pool.posted);
  job->drain();
  post(nullptr);
  while (__atomic_load_n(&job->working, __ATOMIC_ACQUIRE)) sched_yield();
  pthread_mutex_unlock(&pool.owner);
}

// Every library holds this code; all are pointed at the first one's pool.
static void (*share_out)(Job*) = ShareOut;
static int threads = 1;

extern "C" void Configure(void (*shared)(Job*), int count) {
  share_out = shared;
  threads = count;
}

// Subnormals are slow, and MindSpore's threads flush them: every thread must do the same.
struct FlushSubnormals {
#if defined(__x86_64__)
  unsigned before = __builtin_ia32_stmxcsr();
  FlushSubnormals() { __builtin_ia32_ldmxcsr(before | 0x8040); }
  ~FlushSubnormals() { __builtin_ia32_ldmxcsr(before); }
#elif defined(__aarch64__)
  static constexpr uint64_t FZ = 1 << 24;
  uint64_t before;
  static void set(uint64_t control) { asm volatile("msr fpcr, %0" : : "r"(control) : "memory"); }
  FlushSubnormals() {
    asm volatile("mrs %0, fpcr" : "=r"(before));
    set(before | FZ);
  }
  ~FlushSubnormals() { set(before); }
#else
  FlushSubnormals() {}
#endif
};

constexpr int64_t ELEMENTS_PER_THREAD = 32768;  // Fewer are not worth waking one for.
constexpr int64_t RUNS_PER_THREAD = 64;         // Of a pass: many, so that all finish together.

// Calls `body(begin, end)` on runs of `grain` that cover `count`, with at most `useful` threads.
template <class Body>
static void in_parallel(int64_t count, int64_t grain, int64_t useful, const Body& body) {
  Job job = {};
  job.run = [](const void* context, int64_t begin, int64_t end) {
    FlushSubnormals flush;
    (*(const Body*)context)(begin, end);
  };
  job.context = &body, job.count = count, job.grain = grain;
  job.seats = (int)(useful < threads ? useful : threads) - 1;
  share_out(&job);
}
