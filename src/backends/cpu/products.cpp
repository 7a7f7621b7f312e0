#include "backends/cpu/products.h"

namespace gatefuse::cpu {
namespace {

// Up to this many slots, a batch waits for memory and not for arithmetic.
constexpr int most_streaming_slots = 3;
constexpr int most_strip_panels = 63;
constexpr int fewest_panel_rows = 8;

// Neighbouring rows of one expert, for one batch. A strip of n panels deals its rows out so that panel i has
// rows i, i + n, i + 2n and so on. Each lane then reads one long run of memory, and a core fetches many such
// runs at once far faster than a single one.
struct Strip {
  const Batch* batch;
  int64_t first_row;
  int panels;
  int rows;
};

// [slot of the batch, row of the strip]
struct alignas(vector_alignment) Sums {
  float values[std::max(most_batch_slots, most_streaming_slots* most_strip_panels) * most_panel_rows];
};

// An item of work is one panel for one batch.
class Items {
 public:
  Items(const Context& context, const Schedule& schedule, const Matmul& kernel, int64_t rows)
      : batches_(schedule.batches()), rows_(rows), panel_rows_(context.kernels.panel_rows) {
    // A small matrix, such as a router, arrives sooner if all threads read it, though they leave lanes
    // unused.
    while (panel_rows_ > fewest_panel_rows && 2 * count() <= context.team->threads()) panel_rows_ /= 2;
    deals_rows_ = panel_rows_ == context.kernels.panel_rows && kernel.row_order == RowOrder::far_apart;
  }

  int64_t count() const { return std::ssize(batches_) * batch_panels(); }

  // The longest strip that starts at `item` and stops before `end`.
  Strip strip(int64_t item, int64_t end) const {
    const Batch& batch = batches_[item / batch_panels()];
    const int64_t first_row = item % batch_panels() * panel_rows_;
    int64_t panels = 1;
    if (batch.count <= most_streaming_slots && deals_rows_) {
      panels =
          std::clamp<int64_t>(std::min(end - item, (rows_ - first_row) / panel_rows_), 1, most_strip_panels);
      // Runs that lie a round number of bytes apart would compete for the same cache sets.
      if (panels % 32 == 0) panels = panels / 2 + 1;
    }
    return {&batch, first_row, static_cast<int>(panels),
            static_cast<int>(std::min(panels * panel_rows_, rows_ - first_row))};
  }

 private:
  int64_t batch_panels() const { return divide_up(rows_, panel_rows_); }

  std::span<const Batch> batches_;
  int64_t rows_;
  int64_t panel_rows_;
  bool deals_rows_;
};

// One thread's use of a bank.
class Multiplier {
 public:
  Multiplier(const Context& context, const Schedule& schedule, const Bank& bank)
      : context_(context), schedule_(schedule), bank_(bank) {}

  Rows panel(const Strip& strip, int index) const {
    return {bank_.weight.at(strip.batch->expert, strip.first_row + index),
            strip.panels * bank_.weight.strides[1]};
  }

  void multiply(const Strip& strip, Rows upcoming, Sums& sums) {
    const int slots = strip.batch->count;
    const int panel_rows = context_.kernels.panel_rows;
    const int width = strip.panels * panel_rows;
    if (strip.batch != batch_) find_inputs(*strip.batch);
    for (int index = 0; index < strip.panels; ++index) {
      const Panel current{bank_.unpacker, panel(strip, index), std::min(strip.rows, panel_rows),
                          bank_.weight.columns(),
                          index + 1 < strip.panels ? panel(strip, index + 1) : upcoming};
      alignas(vector_alignment) float dealt[most_streaming_slots * most_panel_rows];
      bank_.kernel->multiply(current, inputs_, slots, strip.panels == 1 ? sums.values : dealt);
      if (strip.panels == 1) break;
      for (int i = 0; i < slots * panel_rows; ++i) sums.values[i * strip.panels + index] = dealt[i];
    }
    if (bank_.scales != nullptr) {
      const float scale = bank_.scales[strip.batch->expert];
      for (int i = 0; i < slots * width; ++i) sums.values[i] *= scale;
    }
    if (!bank_.bias) return;
    float bias[most_strip_panels * most_panel_rows];
    context_.load(bank_.bias, bank_.bias.at(strip.batch->expert), strip.first_row, strip.rows, bias);
    for (int slot = 0; slot < slots; ++slot)
      context_.kernels.accumulate(bias, 1, strip.rows, sums.values + slot * width);
  }

 private:
  void find_inputs(const Batch& batch) {
    batch_ = &batch;
    for (int i = 0; i < batch.count; ++i) {
      const int64_t slot = schedule_.slot(batch.first + i);
      inputs_[i] = bank_.inputs.data +
                   (bank_.inputs.by_slot ? batch.first + i : slot / schedule_.top_k()) * bank_.inputs.stride;
    }
  }

  const Context& context_;
  const Schedule& schedule_;
  const Bank& bank_;
  const Batch* batch_ = nullptr;
  const std::byte* inputs_[most_batch_slots];
};

// Adds a slot's sums for one strip to its residual, and stores that.
void store_onto(const Context& context, const Residual& residual, int64_t slot, const Strip& strip,
                const float* sums, const Tensor& out, std::byte* out_row) {
  if (out.type == Type::f32 && residual.rows.data == out.data) {
    context.kernels.accumulate(sums, residual.scale, strip.rows,
                               reinterpret_cast<float*>(out_row) + strip.first_row);
    return;
  }
  float totals[most_strip_panels * most_panel_rows];
  context.load(residual.rows, residual.rows.at(slot), strip.first_row, strip.rows, totals);
  context.kernels.accumulate(sums, residual.scale, strip.rows, totals);
  context.store(out, out_row, strip.first_row, strip.rows, totals);
}

// Calls compute(strip, next strip, sums) for each strip of the range, and stores the sums.
template <class Compute>
void for_strips(const Context& context, const Schedule& schedule, const Items& items, int64_t item,
                int64_t end, const Tensor& out, const Residual& residual, const Compute& compute) {
  Sums sums;
  const Batch* batch = nullptr;
  std::byte* out_rows[most_batch_slots];
  for (Strip strip = items.strip(item, end); item < end;) {
    if (strip.batch != batch) {
      batch = strip.batch;
      for (int i = 0; i < batch->count; ++i) out_rows[i] = out.row(schedule.slot(batch->first + i));
    }
    item += strip.panels;
    // What follows the range is another thread's, and is not worth prefetching.
    const Strip next = item < end ? items.strip(item, end) : strip;
    // A batch's results go to too many rows for the hardware to foresee.
    const int64_t offset = strip.first_row * (out.type == Type::f32 ? 4 : 2);
    for (int i = 0; i < batch->count; ++i) __builtin_prefetch(out_rows[i] + offset, 1);
    compute(strip, next, sums);
    const int width = strip.panels * context.kernels.panel_rows;
    for (int i = 0; i < batch->count; ++i) {
      const float* own = sums.values + i * width;
      if (residual.rows) {
        store_onto(context, residual, schedule.slot(batch->first + i), strip, own, out, out_rows[i]);
      } else {
        context.store(out, out_rows[i], strip.first_row, strip.rows, own);
      }
    }
    strip = next;
  }
}

template <class Body>
void share_out(const Context& context, const Items& items, const Body& body) {
  // Short ranges balance the threads, but each starts with nothing prefetched.
  const int64_t shortest = std::clamp<int64_t>(items.count() / (32 * context.team->threads()), 1, 15);
  context.team->for_ranges(items.count(), shortest, body);
}

}  // namespace

void project(const Context& context, const Schedule& schedule, const Bank& bank, const Tensor& out,
             const Residual& residual) {
  const Items items(context, schedule, *bank.kernel, out.columns());
  share_out(context, items, [&](int64_t begin, int64_t end) {
    Multiplier multiplier(context, schedule, bank);
    for_strips(context, schedule, items, begin, end, out, residual,
               [&](const Strip& strip, const Strip& next, Sums& sums) {
                 multiplier.multiply(strip, multiplier.panel(next, 0), sums);
               });
  });
}

void project_gated(const Context& context, const Schedule& schedule, const Bank& gate, const Bank& up,
                   const Activation& activation, const Tensor& out) {
  const Items items(context, schedule, *gate.kernel, out.columns());
  share_out(context, items, [&](int64_t begin, int64_t end) {
    Multiplier gates(context, schedule, gate);
    Multiplier ups(context, schedule, up);
    Sums up_sums;
    for_strips(context, schedule, items, begin, end, out, {},
               [&](const Strip& strip, const Strip& next, Sums& sums) {
                 gates.multiply(strip, ups.panel(strip, 0), sums);
                 ups.multiply(strip, gates.panel(next, 0), up_sums);
                 context.kernels.activate(activation, up_sums.values,
                                          strip.batch->count * strip.panels * context.kernels.panel_rows,
                                          sums.values);
               });
  });
}

}  // namespace gatefuse::cpu
