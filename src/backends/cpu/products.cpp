#include "backends/cpu/products.h"

namespace gatefuse::cpu {
namespace {

struct alignas(vector_alignment) Sums {
  float values[most_batch_slots * most_panel_rows];
};

// One batch of slots against panels of its expert.
class BatchProduct {
 public:
  BatchProduct(const Context& context, const Schedule& schedule, const Bank& bank, const Batch& batch)
      : context_(context), bank_(bank), batch_(batch), panel_rows_(context.kernels.panel_rows) {
    for (int i = 0; i < batch.count; ++i) {
      const int64_t row = bank.inputs.by_slot ? batch.first + i : schedule.token(batch.first + i);
      inputs_[i] = bank.inputs.data + row * bank.inputs.stride;
    }
  }

  const std::byte* start(int64_t panel, const Batch& batch) const {
    return bank_.weight.at(batch.expert, panel * panel_rows_);
  }
  const std::byte* start(int64_t panel) const { return start(panel, batch_); }

  int rows(int64_t panel) const {
    return static_cast<int>(std::min(panel_rows_, bank_.weight.shape[1] - panel * panel_rows_));
  }

  // With the bias.
  void multiply(int64_t panel, const std::byte* upcoming, Sums& sums) const {
    const Tensor& weight = bank_.weight;
    bank_.kernel->multiply({start(panel), weight.strides[1], rows(panel), weight.columns(), upcoming},
                           inputs_, batch_.count, sums.values);
    if (!bank_.bias) return;
    float bias[most_panel_rows] = {};
    context_.load(bank_.bias, bank_.bias.at(batch_.expert), panel * panel_rows_, rows(panel), bias);
    context_.kernels.add_bias(bias, batch_.count, sums.values);
  }

 private:
  const Context& context_;
  const Bank& bank_;
  const Batch& batch_;
  int64_t panel_rows_;
  const std::byte* inputs_[most_batch_slots];
};

// With no `up`, the epilogue only stores.
void project_panels(const Context& context, const Schedule& schedule, const Bank& bank, const Bank* up,
                    const Activation* activation, const Destination& out) {
  const int64_t panel_rows = context.kernels.panel_rows;
  const int64_t panels = divide_up(bank.weight.shape[1], panel_rows);
  const std::span<const Batch> batches = schedule.batches();
  // An item is one panel for one batch.
  context.team->for_ranges(std::ssize(batches) * panels, 1, INT64_MAX, [&](int64_t item, int64_t end) {
    Sums sums;
    Sums up_sums;
    std::byte* out_rows[most_batch_slots];
    while (item < end) {
      const Batch& batch = batches[item / panels];
      const BatchProduct product(context, schedule, bank, batch);
      const BatchProduct up_product(context, schedule, up != nullptr ? *up : bank, batch);
      for (int i = 0; i < batch.count; ++i) {
        out_rows[i] = out.rows.row(out.by_position ? batch.first + i : schedule.slot(batch.first + i));
      }
      for (int64_t panel = item % panels; panel < panels && item < end; ++panel, ++item) {
        // What follows the range is another thread's.
        const int64_t next = std::min(item + 1, end - 1);
        const std::byte* upcoming = product.start(next % panels, batches[next / panels]);
        product.multiply(panel, up != nullptr ? up_product.start(panel) : upcoming, sums);
        if (up != nullptr) {
          up_product.multiply(panel, upcoming, up_sums);
          context.kernels.activate(*activation, up_sums.values, batch.count, sums.values);
        }
        for (int i = 0; i < batch.count; ++i) {
          context.store(out.rows, out_rows[i], panel * panel_rows, product.rows(panel),
                        sums.values + i * panel_rows);
        }
      }
    }
  });
}

}  // namespace

void project(const Context& context, const Schedule& schedule, const Bank& bank, const Destination& out) {
  project_panels(context, schedule, bank, nullptr, nullptr, out);
}

void project_gated(const Context& context, const Schedule& schedule, const Bank& gate, const Bank& up,
                   const Activation& activation, const Destination& out) {
  project_panels(context, schedule, gate, &up, &activation, out);
}

WeightedSum::WeightedSum(Context& context, const Tensor& out)
    : out_(out),
      panels_(divide_up(out.columns(), context.kernels.panel_rows)),
      panel_values_(out.shape[0] * context.kernels.panel_rows),
      totals_(context.arena.take<float>(panels_ * panel_values_)) {}

void WeightedSum::run(const Context& context, std::span<const Term> terms, const Tensor& residual,
                      float scale) const {
  // A range's totals should stay in the second-level cache, but each range reads all the inputs.
  constexpr int64_t cached_totals = 64 * 1024;
  const int64_t longest = std::max<int64_t>(cached_totals / panel_values_, 8);
  context.team->for_ranges(panels_, 1, longest, [&](int64_t begin, int64_t end) {
    std::fill(totals_ + begin * panel_values_, totals_ + end * panel_values_, 0.0F);
    for (const Term& term : terms) add_term(context, term, begin, end);
    write(context, residual, scale, begin, end);
  });
}

void WeightedSum::add_term(const Context& context, const Term& term, int64_t begin, int64_t end) const {
  const Schedule& schedule = *term.schedule;
  Sums sums;
  float weights[most_batch_slots];
  int32_t tokens[most_batch_slots];
  for (const Batch& batch : schedule.batches()) {
    const BatchProduct product(context, schedule, *term.bank, batch);
    const Batch& next_batch = *std::min(&batch + 1, &schedule.batches().back());
    for (int i = 0; i < batch.count; ++i) {
      weights[i] = term.weights[schedule.slot(batch.first + i)];
      tokens[i] = static_cast<int32_t>(schedule.token(batch.first + i));
    }
    for (int64_t panel = begin; panel < end; ++panel) {
      product.multiply(panel, panel + 1 < end ? product.start(panel + 1) : product.start(begin, next_batch),
                       sums);
      context.kernels.accumulate(sums.values, weights, tokens, batch.count, totals_ + panel * panel_values_);
    }
  }
}

void WeightedSum::write(const Context& context, const Tensor& residual, float scale, int64_t begin,
                        int64_t end) const {
  const int64_t panel_rows = context.kernels.panel_rows;
  const int64_t start = begin * panel_rows;
  for (int64_t token = 0; token < out_.shape[0]; ++token) {
    for_pieces(std::min(end * panel_rows, out_.columns()) - start, [&](int64_t first, int count) {
      float values[piece_values] = {};
      if (residual) context.load(residual, residual.at(token), start + first, count, values);
      const float* totals = totals_ + (start + first) / panel_rows * panel_values_ + token * panel_rows;
      for (int64_t column = 0; column < count; column += panel_rows, totals += panel_values_) {
        for (int64_t row = 0; row < panel_rows; ++row) values[column + row] += scale * totals[row];
      }
      context.store(out_, out_.at(token), start + first, count, values);
    });
  }
}

}  // namespace gatefuse::cpu
