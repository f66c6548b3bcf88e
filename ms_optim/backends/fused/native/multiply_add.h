// For matrix products. Kernels are built without contraction, which would halve their speed.
template <class Vector>
static inline __attribute__((always_inline)) Vector multiply_add(Vector a, Vector b, Vector sum) {
#if defined(__FMA__)
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#elif defined(__aarch64__)
  asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
#else
  return a * b + sum;
#endif
}
