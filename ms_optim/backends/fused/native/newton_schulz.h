// rules/newton_schulz.py within the CPU's launch, in place. `Plan` and `Part` mirror iteration.py.
// No result depends on which thread takes a tile or a block.
struct Part {
  int64_t start, size, period, length;
  DEVICE int64_t position(int64_t i) const { return start + (size == length ? i : i / size * period + i % size); }
  DEVICE bool is_unbroken(int64_t i) const { return i + SIDE <= length && (size == length || i % size + SIDE <= size); }
};

// How the tensors of a bucket divide into blocks. The parts follow, and then each block's factor.
struct Plan {
  int64_t matrices, height, width, row_parts, column_parts;
  int64_t room;  // The tiles that its largest block needs.

  const Part* parts() const { return (const Part*)(this + 1); }
  const double* factors() const { return (const double*)(parts() + row_parts + column_parts); }
  int64_t blocks() const { return matrices * row_parts * column_parts; }
};

struct NewtonSchulzStep {
  Polynomial terms;
  bool ends_run;  // Of steps that are taken on one Gram matrix.
};

// One kernel's call: its steps, and the numbers of its slots. Only NorMuon has the last four.
struct Iteration {
  int64_t kernel;
  const NewtonSchulzStep* steps;
  int step_count, plan, values, eps, moments = -1, kept, added, row_eps;
};

struct Block {
  float* matrix;
  int64_t width;
  Part rows, columns;

  // `SIDE` elements of a row, with zeros beyond the block.
  DEVICE void read(Vector* to, int64_t row, int64_t column) const {
    const float* from = matrix + rows.position(row) * width;
    if (row < rows.length && columns.is_unbroken(column)) {
      memcpy(to, from + columns.position(column), SIDE * sizeof(float));
      return;
    }
    memset(to, 0, SIDE * sizeof(float));
    for (int64_t k = 0; k < SIDE && row < rows.length && column + k < columns.length; k++) {
      ((float*)to)[k] = from[columns.position(column + k)];
    }
  }
  DEVICE void write(int64_t row, int64_t column, const Vector* from, float factor) const {
    if (row >= rows.length) return;
    float* to = matrix + rows.position(row) * width;
    if (columns.is_unbroken(column)) {
      to += columns.position(column);
      for (int v = 0; v < VECTORS_IN_A_ROW; v++) store(to + v * WIDTH, WIDTH, V{factor * from[v]});
      return;
    }
    for (int64_t k = 0; k < SIDE && column + k < columns.length; k++) {
      to[columns.position(column + k)] = factor * ((const float*)from)[k];
    }
  }

  // Returns the sum of the squares, and leaves each row's in `of_rows`.
  double squares(double* of_rows, int64_t team) const {
    each_of(rows.length, team, [&](int64_t row) {
      WideSum sums[VECTORS_IN_A_ROW];
      for (int64_t column = 0; column < columns.length; column += SIDE) {
        Vector some[VECTORS_IN_A_ROW];
        read(some, row, column);
        UNROLL for (int v = 0; v < VECTORS_IN_A_ROW; v++) sums[v].add(some[v], some[v]);
      }
      of_rows[row] = 0;
      for (const WideSum& sum : sums) of_rows[row] += sum.total();
    });
    double total = 0;
    for (int64_t row = 0; row < rows.length; row++) total += of_rows[row];
    return total;
  }
};

// A block's iteration, on the block or its transpose, whichever is tall.
struct Iterating {
  const Block& block;
  const int64_t team;
  const bool is_wide = block.rows.length < block.columns.length;
  const int64_t height = tiles_in(is_wide ? block.columns.length : block.rows.length);
  const int64_t width = tiles_in(is_wide ? block.rows.length : block.columns.length);

  void pack(Tiled x, float factor) const {
    each_of(tiles_in(block.rows.length), team, [&](int64_t down) {
      for (int64_t across = 0; across < tiles_in(block.columns.length); across++) {
        Tile turned, &tile = is_wide ? turned : x.at(down, across);
        for (int r = 0; r < SIDE; r++) {
          block.read(tile.at[r], down * SIDE + r, across * SIDE);
          for (Vector& some : tile.at[r]) some *= factor;
        }
        if (is_wide) transpose(x.at(across, down), tile);
      }
    });
  }

  void unpack(const Tile& tile, int64_t row, int64_t column, float factor) const {
    Tile turned;
    if (is_wide) transpose(turned, tile);
    const int64_t down = is_wide ? column : row, across = is_wide ? row : column;
    for (int r = 0; r < SIDE; r++) {
      block.write(down * SIDE + r, across * SIDE, (is_wide ? turned : tile).at[r], factor);
    }
  }

  void run(const Iteration& call, Tile* room, float before, float after) const {
    auto taken = [&](int64_t rows) {
      const Tiled made = {room, rows};
      return room += made.pitch() * width, made;
    };
    auto swap = [](Tiled& one, Tiled& other) {
      const Tiled first = one;
      one = other, other = first;
    };
    Tiled x = taken(height), next = taken(height);
    Tiled gram = taken(width), factor = taken(width), total = taken(width), spare = taken(width);
    pack(x, before);
    for (int number = 0, in_run = 0; number < call.step_count; number++) {
      const NewtonSchulzStep& step = call.steps[number];
      if (in_run == 0) {
        symmetric_product(gram, x, x, team);
        symmetric_product(total, gram, gram, team, step.terms);
      } else {
        symmetric_product(spare, in_run == 1 ? total : factor, gram, team);
        symmetric_product(gram, spare, in_run == 1 ? total : factor, team);
        symmetric_product(factor, gram, gram, team, step.terms);
        symmetric_product(spare, total, factor, team);
        swap(total, spare);
      }
      in_run = step.ends_run ? 0 : in_run + 1;
      if (!step.ends_run) continue;
      const bool is_last = number + 1 == call.step_count;
      each_of(height * width, team, [&](int64_t task) {
        const int64_t row = task / width, column = task % width;
        Tile last, &sum = is_last ? last : next.at(row, column);
        multiply<false>(sum, &x.at(row, 0), x.pitch(), &total.at(0, column), width);
        if (is_last) unpack(sum, row, column, after);
      });
      swap(x, next);
    }
  }
};

// NorMuon. The rows' second moments lie `stride` apart.
static void even_out_rows(const Iteration& call, const Member& t, const Block& block, float* moments,
                          int64_t stride, double factor, double* of_rows, int64_t team) {
  const double kept = *t.number<double>(call.kept), added = *t.number<double>(call.added);
  const double before = block.squares(of_rows, team);
  double after = 1e-30;
  for (int64_t row = 0; row < block.rows.length; row++) {
    float& moment = moments[block.rows.position(row) * stride];
    moment = (float)(kept * moment + added * of_rows[row] / block.columns.length);
    const double own = 1 / (op_sqrt(moment) + *t.number<double>(call.row_eps));
    after += of_rows[row] * own * own;
    of_rows[row] = own;
  }
  factor *= op_sqrt(before / after);
  each_of(block.rows.length, team, [&](int64_t row) {
    for (int64_t column = 0; column < block.columns.length; column += SIDE) {
      Vector some[VECTORS_IN_A_ROW];
      block.read(some, row, column);
      block.write(row, column, some, (float)(factor * of_rows[row]));
    }
  });
}

static void orthogonalize_block(const Iteration& call, const Member& t, const Plan& plan, int64_t number,
                                Tile* room, int64_t team) {
  const int64_t in_a_matrix = plan.row_parts * plan.column_parts, matrix = number / in_a_matrix;
  const int64_t down = number % in_a_matrix / plan.column_parts, across = number % plan.column_parts;
  const Block block = {t.elements<float>(call.values) + matrix * plan.height * plan.width, plan.width,
                       plan.parts()[down], plan.parts()[plan.row_parts + across]};
  const double factor = plan.factors()[number % in_a_matrix];
  const double norm = op_max(op_sqrt(block.squares((double*)room, team)), *t.number<double>(call.eps));
  Iterating{block, team}.run(call, room, (float)(1 / norm), call.moments < 0 ? (float)factor : 1);
  if (call.moments < 0) return;
  const int64_t first = (t.t.position * plan.matrices + matrix) * plan.height * plan.column_parts + across;
  even_out_rows(call, t, block, t.buffer<float>(call.moments) + first, plan.column_parts, factor,
                (double*)room, team);
}

// Calls `visit(t, plan, number)` for each small block, or each large one, of the tensors that are
// being updated. The others' `eps` is 0, as are all the values that a call is given for them.
template <class Visit> static void for_blocks_of(const Step& c, const Iteration& call, bool small, Visit visit) {
  for (int64_t i = 0; i < c.header().tensors; i++) {
    const Member t = {c, c.tensor(i), 0};
    if (t.kernel() != call.kernel || !t.t.length || *t.number<double>(call.eps) == 0) continue;
    const Plan& plan = *t.buffer<Plan>(call.plan);
    if ((plan.room <= SMALL_ROOM) != small) continue;
    for (int64_t number = 0; number < plan.blocks(); number++) visit(t, plan, number);
  }
}

// Small blocks go to one thread each, and stay in its cache. All threads share each of the others.
static void orthogonalize(const Step& c, const Iteration& call) {
  FlushSubnormals flush;
  Tile* room = (Tile*)(((uintptr_t)c.data[c.header().room_at] / sizeof(Tile) + 1) * sizeof(Tile));
  int64_t small = 0, own_room = 1;
  for_blocks_of(c, call, true, [&](const Member&, const Plan& plan, int64_t) {
    small++, own_room = plan.room > own_room ? plan.room : own_room;
  });
  int64_t team = c.header().room / own_room;
  team = team < threads ? team : threads, team = team < small ? team : small;
  const int64_t alone = team > 1 ? small - small % team : 0;
  int64_t next = 0;
  in_parallel(alone ? team : 0, 1, team, [&](int64_t own, int64_t) {
    int64_t met = 0, claimed = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED);
    for_blocks_of(c, call, true, [&](const Member& t, const Plan& plan, int64_t number) {
      if (met++ != claimed || claimed >= alone) return;
      orthogonalize_block(call, t, plan, number, room + own * own_room, 1);
      claimed = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED);
    });
  });
  int64_t met = 0;
  auto together = [&](const Member& t, const Plan& plan, int64_t number) {
    const int64_t useful = plan.room / TILES_PER_THREAD + 1;
    if (met++ >= alone) orthogonalize_block(call, t, plan, number, room, useful < threads ? useful : threads);
  };
  for_blocks_of(c, call, true, together);
  for_blocks_of(c, call, false, together);
}

#define ON_OPS(stage) stage(c);
