// What objective.py's RowGradients computes, for DistMult and ComplEx, with no graph of ops.
// Every number is summed in one order, so the result does not depend on the count of threads.
constexpr int64_t ROWS_PER_TASK = 32;
constexpr int64_t PRODUCTS_PER_THREAD = 1 << 21;  // Fewer are not worth waking one for.
constexpr int64_t ENTITY_TASKS = 8;

struct Settings {  // As in fused.py.
  float is_complex, corrupts_heads, temperature, decay, norm;
};

struct Step {
  const int32_t *anchors, *answers;
  const float *entities, *negatives, *relations;
  Settings settings;
  float *entity_slopes, *negative_slopes, *relation_slopes;
  int64_t entity_count, chunks, positives, candidates, width;  // The middle two are per chunk.

  // Scratch, padded for `Product`. What the padding holds never reaches a result.
  int64_t rows, columns, stride;
  float *padded, *transposed, *queries, *weights, *anchor_slopes, *sums, *positive_slopes, *spares;

  bool find_scratch() {
    rows = round_up(positives, WIDTH), columns = round_up(candidates, WIDTH);
    stride = round_up(width, WIDTH);
    float** parts[] = {&padded,  &transposed,    &sums,           &queries,
                       &weights, &anchor_slopes, &positive_slopes, &spares};
    int64_t sizes[] = {columns * stride, columns * stride, columns * stride, rows * stride,
                       rows * columns,   rows * stride,    rows,             rows / WIDTH * stride};
    int64_t needed = 0;
    for (int64_t size : sizes) needed += chunks * size;
    static thread_local float* memory = nullptr;
    static thread_local int64_t held = 0;
    if (held < needed) {
      free(memory);
      memory = (float*)calloc(needed + WIDTH, sizeof(float));
      held = memory ? needed : 0;
      if (!memory) return false;
    }
    float* next = (float*)round_up((int64_t)memory, sizeof(Floats));
    for (int i = 0; i < 8; next += chunks * sizes[i++]) *parts[i] = next;
    return true;
  }

  // out = x * y; for complex rows, x * conj(y) if `conjugate`.
  void times(float* __restrict out, const float* x, const float* y, bool conjugate) const {
    if (!settings.is_complex) {
      for (int64_t i = 0; i < width; i++) out[i] = x[i] * y[i];
      return;
    }
    float sign = conjugate ? -1 : 1;
    for (int64_t i = 0, j = width / 2; j < width; i++, j++) {
      out[i] = x[i] * y[i] - x[j] * (sign * y[j]);
      out[j] = x[j] * y[i] + x[i] * (sign * y[j]);
    }
  }

  void add_scaled(float* __restrict out, const float* x, float factor) const {
    for (int64_t i = 0; i < width; i++) out[i] += factor * x[i];
  }

  void set_to_penalty_slope(float* __restrict out, const float* x) const {
    float decay = settings.decay;
    if (!decay) {
      memset(out, 0, width * sizeof(float));
    } else if (settings.norm == 1) {
      for (int64_t i = 0; i < width; i++) out[i] = x[i] > 0 ? decay : x[i] < 0 ? -decay : 0;
    } else {
      for (int64_t i = 0; i < width; i++) out[i] = x[i] * decay;
      for (int power = 2; power < settings.norm; power++) {
        for (int64_t i = 0; i < width; i++) out[i] *= fabsf(x[i]);
      }
    }
  }

  // Turns a positive's scores against its negatives into the loss's slopes.
  void weigh(float* scores, float share) const {
    Floats *vectors = (Floats*)scores, total = {}, most = splat(scores[0]);
    for (int64_t j = candidates; j < columns; j++) scores[j] = scores[0];
    for (int64_t v = 0; v < columns / WIDTH; v++) most = vectors[v] > most ? vectors[v] : most;
    float top = most[0];
    for (int lane = 1; lane < WIDTH; lane++) top = most[lane] > top ? most[lane] : top;
    for (int64_t v = 0; v < columns / WIDTH; v++) {
      Floats weight = exp_of_negative((vectors[v] - top) * settings.temperature);
      for (int64_t lane = candidates - v * WIDTH; lane < WIDTH; lane++) weight[lane] = 0;
      total += weight;
      vectors[v] = weight * sigmoid(vectors[v]);
    }
    float factor = share / sum_of(total);
    for (int64_t v = 0; v < columns / WIDTH; v++) vectors[v] *= factor;
  }

  void pack_negatives(int64_t chunk, int64_t first, int64_t count) const {
    const float* from = negatives + (chunk * candidates + first) * width;
    float* to = transposed + chunk * stride * columns + first;
    for (int64_t j = 0; j < count; j++) {
      memcpy(padded + (chunk * columns + first + j) * stride, from + j * width, 4 * width);
    }
    for (int64_t i = 0; i < width; i++) {
      for (int64_t j = 0; j < count; j++) to[i * columns + j] = from[j * width + i];
    }
  }

  void differentiate_positives(int64_t chunk, int64_t first, int64_t count) const {
    int64_t triple = chunk * positives + first, row = chunk * rows + first;
    float *query = queries + row * stride, *slope = anchor_slopes + row * stride;
    float *weight = weights + row * columns, share = 0.5f / (chunks * positives);
    bool heads = settings.corrupts_heads;
    for (int64_t i = 0; i < count; i++) {
      const float* anchor = entities + anchors[triple + i] * width;
      times(query + i * stride, anchor, relations + (triple + i) * width, heads);
    }
    int64_t start = chunk * columns * stride;
    Product{weight, query, stride, 1, transposed + start, count, width, columns}.run();
    for (int64_t i = 0; i < count; i++) weigh(weight + i * columns, share);
    Product{slope, weight, columns, 1, padded + start, count, candidates, stride}.run();
    float* spare = spares + row / WIDTH * stride;
    for (int64_t end = triple + count; triple < end; triple++, query += stride, slope += stride) {
      const float *anchor = entities + anchors[triple] * width;
      const float *answer = entities + answers[triple] * width;
      const float* relation = relations + triple * width;
      float positive_slope = -share * sigmoid(splat(-dot(query, answer, width)))[0];
      positive_slopes[row++] = positive_slope;
      add_scaled(slope, answer, positive_slope);
      // `slope` is the query's. It gives the relation's, and is replaced by the anchor's.
      float* out = relation_slopes + triple * width;
      times(out, heads ? anchor : slope, heads ? slope : anchor, true);
      times(spare, slope, relation, !heads);
      memcpy(slope, spare, width * sizeof(float));
      set_to_penalty_slope(spare, relation);
      add_scaled(out, spare, 1);
    }
  }

  void differentiate_negatives(int64_t chunk, int64_t first, int64_t count) const {
    float* sum = sums + (chunk * columns + first) * stride;
    const float* weight = weights + chunk * rows * columns + first;
    Product{sum, weight, 1, columns, queries + chunk * rows * stride, count, positives, stride}.run();
    for (int64_t j = 0; j < count; j++) {
      int64_t start = (chunk * candidates + first + j) * width;
      set_to_penalty_slope(negative_slopes + start, negatives + start);
      add_scaled(negative_slopes + start, sum + j * stride, 1);
    }
  }

  void differentiate_entities(int64_t first, int64_t end) const {
    for (int64_t i = first; i < end; i++) {
      set_to_penalty_slope(entity_slopes + i * width, entities + i * width);
    }
    for (int64_t chunk = 0, triple = 0; chunk < chunks; chunk++) {
      for (int64_t row = chunk * rows; row < chunk * rows + positives; row++, triple++) {
        int64_t anchor = anchors[triple], answer = answers[triple];
        if (first <= anchor && anchor < end) {
          add_scaled(entity_slopes + anchor * width, anchor_slopes + row * stride, 1);
        }
        if (first <= answer && answer < end) {
          add_scaled(entity_slopes + answer * width, queries + row * stride, positive_slopes[row]);
        }
      }
    }
  }

  template <class Task> void share(int64_t count, const Task& task) const {
    int64_t useful = chunks * positives * candidates * width / PRODUCTS_PER_THREAD;
    in_parallel(count, 1, useful, [&](int64_t index, int64_t) { task(index); });
  }

  typedef void (Step::*Pass)(int64_t chunk, int64_t first, int64_t count) const;

  void run_in_blocks(Pass pass, int64_t per_chunk) const {
    int64_t blocks = round_up(per_chunk, ROWS_PER_TASK) / ROWS_PER_TASK;
    share(chunks * blocks, [&](int64_t task) {
      int64_t first = task % blocks * ROWS_PER_TASK, left = per_chunk - first;
      (this->*pass)(task / blocks, first, left < ROWS_PER_TASK ? left : ROWS_PER_TASK);
    });
  }

  void run() const {
    run_in_blocks(&Step::pack_negatives, candidates);
    run_in_blocks(&Step::differentiate_positives, positives);
    run_in_blocks(&Step::differentiate_negatives, candidates);
    share(ENTITY_TASKS, [&](int64_t task) {
      differentiate_entities(entity_count * task / ENTITY_TASKS,
                             entity_count * (task + 1) / ENTITY_TASKS);
    });
  }
};

// `data` is RowGradients' five inputs, the settings and the three gradients. 0 means success.
extern "C" int Differentiate(void** data, int64_t triples, int64_t entities, int64_t chunks,
                             int64_t candidates, int64_t width) {
  float** rows = (float**)data;
  Step step = {(int32_t*)data[0], (int32_t*)data[1], rows[2], rows[3], rows[4],
               *(Settings*)data[5], rows[6], rows[7], rows[8],
               entities, chunks, triples / chunks, candidates, width};
  if (!step.find_scratch()) return 1;
  step.run();
  return 0;
}
