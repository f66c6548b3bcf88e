// What objective.py's RowGradients computes, for DistMult and ComplEx, with no graph of ops.
// Every number is summed in one order, so the result does not depend on the count of threads.
constexpr int64_t ROWS_PER_TASK = 32;
constexpr int64_t PRODUCTS_PER_THREAD = 1 << 21;  // Fewer are not worth waking one for.
constexpr int64_t ENTITY_TASKS = 8;

struct Settings {  // As in fused.py.
  float is_complex, corrupts_heads, temperature, decay, norm;
  float is_hinge, margin, pairwise, by_degree, n3, offset;
};

struct Step {
  const int32_t *anchors, *answers;
  const float *entities, *negatives, *relations, *kept, *importance;  // The last two may be null.
  const int32_t* places;  // Null unless the loss is the cross-entropy.
  Settings settings;
  float *entity_slopes, *negative_slopes, *relation_slopes;
  int64_t entity_count, chunks, positives, drawn, width;  // The middle two are per chunk.

  // A chunk's candidates are `own` of its answers, and then the negatives that were drawn.
  int64_t own, candidates;
  // Scratch, padded for `Product`. What the padding holds never reaches a result.
  int64_t rows, vectors, columns, stride;
  float *padded, *transposed, *queries, *weights, *anchor_slopes, *sums, *positive_slopes, *spares;

  bool find_scratch() {
    own = settings.by_degree ? positives : 0, candidates = own + drawn;
    rows = round_up(positives, WIDTH), vectors = round_up(candidates, WIDTH) / WIDTH;
    columns = pitch_of(candidates), stride = pitch_of(width);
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

  void add_n3_slope(float* __restrict out, const float* x) const {
    float factor = 3 * settings.n3 / (chunks * positives);
    if (!factor) return;
    if (!settings.is_complex) {
      for (int64_t i = 0; i < width; i++) out[i] += factor * fabsf(x[i]) * x[i];
      return;
    }
    for (int64_t i = 0, j = width / 2; j < width; i++, j++) {
      float size = factor * sqrtf(x[i] * x[i] + x[j] * x[j]);
      out[i] += size * x[i], out[j] += size * x[j];
    }
  }

  void drop_out(float* __restrict row, int64_t triple) const {
    if (!kept) return;
    for (int64_t i = 0; i < width; i++) row[i] *= kept[triple * width + i];
  }

  Floats cost_slope(Floats x) const {
    return settings.is_hinge ? (x > -settings.margin ? splat(1) : Floats{}) : sigmoid(x);
  }

  float largest(const Floats* scores, float top) const {
    Floats most = splat(top);
    for (int64_t v = 0; v < vectors; v++) most = scores[v] > most ? scores[v] : most;
    for (int lane = 0; lane < WIDTH; lane++) top = most[lane] > top ? most[lane] : top;
    return top;
  }

  void scale(Floats* scores, float factor) const {
    for (int64_t v = 0; v < vectors; v++) scores[v] *= factor;
  }

  // These three turn the negatives' scores into their slopes, and give the positive's slope.
  float weigh_singly(Floats* scores, float positive, float share) const {
    float top = largest(scores, -INFINITY);
    Floats total = {};
    for (int64_t v = 0; v < vectors; v++) {
      Floats weight = exp_of_negative((scores[v] - top) * settings.temperature);
      for (int64_t lane = candidates - v * WIDTH; lane < WIDTH; lane++) weight[lane] = 0;
      total += weight;
      scores[v] = weight * cost_slope(scores[v]);
    }
    scale(scores, share / 2 / sum_of(total));
    return -share / 2 * cost_slope(splat(-positive))[0];
  }

  float weigh_pairs(Floats* scores, float positive, float share) const {
    Floats total = {};
    for (int64_t v = 0; v < vectors; v++) {
      total += scores[v] = cost_slope(scores[v] - positive) * (share / candidates);
    }
    return -sum_of(total);
  }

  float weigh_by_softmax(Floats* scores, float positive, float share) const {
    float top = largest(scores, positive);
    Floats total = {};
    for (int64_t v = 0; v < vectors; v++) total += scores[v] = exp_of_negative(scores[v] - top);
    float factor = share / (sum_of(total) + exp_of_negative(splat(positive - top))[0]);
    scale(scores, factor);
    return -sum_of(total) * factor;
  }

  float weigh(float* __restrict scores, float positive, int64_t triple) const {
    float share = (importance ? importance[triple] : 1.0f) / (chunks * positives), slope;
    for (int64_t j = candidates; j < vectors * WIDTH; j++) scores[j] = -INFINITY;
    if (own) scores[triple % own] = 0;
    if (places) {
      const int32_t *place = places + triple / positives * candidates, answer = answers[triple];
      for (int64_t j = 0; j < candidates; j++) scores[j] = place[j] == answer ? -INFINITY : scores[j];
      slope = weigh_by_softmax((Floats*)scores, positive - settings.offset, share);
    } else if (settings.pairwise) {
      slope = weigh_pairs((Floats*)scores, positive, share);
    } else {
      slope = weigh_singly((Floats*)scores, positive, share);
    }
    if (own) scores[triple % own] = 0;
    return slope;
  }

  void pack_candidates(int64_t chunk, int64_t first, int64_t count) const {
    float* from = padded + (chunk * columns + first) * stride;
    for (int64_t j = first; j < first + count; j++) {
      const float* row = j < own ? entities + answers[chunk * own + j] * width
                                 : negatives + (chunk * drawn + j - own) * width;
      memcpy(from + (j - first) * stride, row, width * sizeof(float));
    }
    float* to = transposed + chunk * stride * columns + first;
    for (int64_t i = 0; i < width; i++) {
      for (int64_t j = 0; j < count; j++) to[i * columns + j] = from[j * stride + i];
    }
  }

  void differentiate_positives(int64_t chunk, int64_t first, int64_t count) const {
    int64_t triple = chunk * positives + first, row = chunk * rows + first;
    float *query = queries + row * stride, *slope = anchor_slopes + row * stride;
    float* weight = weights + row * columns;
    bool heads = settings.corrupts_heads;
    for (int64_t i = 0; i < count; i++) {
      const float* anchor = entities + anchors[triple + i] * width;
      times(query + i * stride, anchor, relations + (triple + i) * width, heads);
      drop_out(query + i * stride, triple + i);
    }
    int64_t start = chunk * columns * stride, padded_width = round_up(width, WIDTH);
    Product{weight, query, stride, 1, transposed + start, count, width, vectors * WIDTH}.run();
    for (int64_t i = 0; i < count; i++) {
      float positive = dot(query + i * stride, entities + answers[triple + i] * width, width);
      positive_slopes[row + i] = weigh(weight + i * columns, positive, triple + i);
    }
    Product{slope, weight, columns, 1, padded + start, count, candidates, padded_width}.run();
    float* spare = spares + row / WIDTH * stride;
    for (int64_t end = triple + count; triple < end; triple++, row++, slope += stride) {
      const float* anchor = entities + anchors[triple] * width;
      const float* relation = relations + triple * width;
      add_scaled(slope, entities + answers[triple] * width, positive_slopes[row]);
      drop_out(slope, triple);
      // `slope` is the query's. It gives the relation's, and is replaced by the anchor's.
      float* out = relation_slopes + triple * width;
      times(out, heads ? anchor : slope, heads ? slope : anchor, true);
      times(spare, slope, relation, !heads);
      memcpy(slope, spare, width * sizeof(float));
      add_n3_slope(slope, anchor);
      set_to_penalty_slope(spare, relation);
      add_n3_slope(spare, relation);
      add_scaled(out, spare, 1);
    }
  }

  void differentiate_candidates(int64_t chunk, int64_t first, int64_t count) const {
    float* sum = sums + (chunk * columns + first) * stride;
    const float* weight = weights + chunk * rows * columns + first;
    const float* query = queries + chunk * rows * stride;
    Product{sum, weight, 1, columns, query, count, positives, round_up(width, WIDTH)}.run();
    for (int64_t j = first < own ? own : first; j < first + count; j++) {
      int64_t start = (chunk * drawn + j - own) * width;
      set_to_penalty_slope(negative_slopes + start, negatives + start);
      add_scaled(negative_slopes + start, sum + (j - first) * stride, 1);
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
          float* out = entity_slopes + answer * width;
          add_scaled(out, queries + row * stride, positive_slopes[row]);
          add_n3_slope(out, entities + answer * width);
          if (own) add_scaled(out, sums + (chunk * columns + triple % own) * stride, 1);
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
    run_in_blocks(&Step::pack_candidates, candidates);
    run_in_blocks(&Step::differentiate_positives, positives);
    run_in_blocks(&Step::differentiate_candidates, candidates);
    share(ENTITY_TASKS, [&](int64_t task) {
      differentiate_entities(entity_count * task / ENTITY_TASKS,
                             entity_count * (task + 1) / ENTITY_TASKS);
    });
  }
};

// `data` is RowGradients' nine inputs, the settings and the three gradients. 0 means success.
extern "C" int Differentiate(void** data, int64_t triples, int64_t entities, int64_t chunks,
                             int64_t drawn, int64_t width) {
  float** rows = (float**)data;
  Step step = {(int32_t*)data[0], (int32_t*)data[1], rows[2], rows[3], rows[4],
               rows[6], rows[7], (int32_t*)data[8],
               *(Settings*)data[9], rows[10], rows[11], rows[12],
               entities, chunks, triples / chunks, drawn, width};
  if (!step.find_scratch()) return 1;
  step.run();
  return 0;
}
