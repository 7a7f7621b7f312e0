#include "blocks/adapters.h"

#include <algorithm>

#include "base/text.h"
#include "blocks/folding.h"

namespace gatefuse::blocks {
namespace {

// The rows that two views of a file share, counted in each.
struct Overlap {
  int64_t in_first = 0;
  int64_t in_second = 0;
  int64_t rows = 0;
};

Overlap overlap(const Tensor& first, const Tensor& second) {
  const auto start = [](const Tensor& rows) { return reinterpret_cast<intptr_t>(rows.data); };
  const intptr_t begin = std::max(start(first), start(second));
  const intptr_t end = std::min(start(first) + first.rows() * first.row_bytes(),
                                start(second) + second.rows() * second.row_bytes());
  if (begin >= end) return {};
  const int64_t bytes = first.row_bytes();
  return {(begin - start(first)) / bytes, (begin - start(second)) / bytes, (end - begin) / bytes};
}

}  // namespace

Adapters::Adapters(const gguf::File& file, weights::Catalog& catalog, std::span<const Lora> products)
    : catalog_(catalog) {
  if (!products.empty() && is_folded(file))
    fail(Status::unsupported, file.label(), ": gatefuse applies no adapter to folded weights");
  for (const Lora& product : products) {
    const gguf::TensorInfo* info = file.find_tensor(product.weight);
    const Tensor matrix = info != nullptr ? file.view(*info) : Tensor{};
    if (matrix.rank != 2 || product.rank < 1 || product.rank > INT16_MAX || product.first_row < 0 ||
        product.rows < 1 || product.rows > matrix.rows() - product.first_row ||
        std::ssize(product.down) != product.rank * matrix.columns() ||
        std::ssize(product.up) != product.rows * product.rank) {
      fail(Status::invalid_argument, "the adapter's ", product.label, " does not fit the model's ",
           in_quotes(product.weight));
    }
    targets_.push_back({&product, matrix.slice(0, product.first_row, product.rows)});
  }
}

bool Adapters::touches(const weights::Projections& projections) const {
  return std::ranges::any_of(projections, [&](const Projection& projection) {
    return std::ranges::any_of(
        targets_, [&](const Target& target) { return overlap(projection.weight, target.rows).rows != 0; });
  });
}

// The downs lie one below the other, and the ups along a diagonal.
SideProduct Adapters::beside(const weights::Projections& projections) {
  std::vector<std::pair<const Lora*, Overlap>> found;
  int64_t rows = 0;
  int64_t ranks = 0;
  for (const Projection& projection : projections) {
    for (Target& target : targets_) {
      Overlap shared = overlap(projection.weight, target.rows);
      if (shared.rows == 0) continue;
      shared.in_first += rows;
      found.emplace_back(target.product, shared);
      ranks += target.product->rank;
      target.is_applied = true;
    }
    rows += projection.weight.rows();
  }
  if (found.empty()) return {};

  ranks = round_up(ranks, Adapter::rank_step);
  const Tensor down = catalog_.allocate(Type::f16, std::array{ranks, projections.front().weight.columns()});
  const Tensor up = catalog_.allocate(Type::f16, std::array{rows, ranks});
  int64_t first = 0;
  for (const auto& [product, shared] : found) {
    std::ranges::copy(product->down, reinterpret_cast<uint16_t*>(down.at(first)));
    for (int64_t row = 0; row < shared.rows; ++row) {
      std::copy_n(&product->up[(shared.in_second + row) * product->rank], product->rank,
                  reinterpret_cast<uint16_t*>(up.at(shared.in_first + row)) + first);
    }
    first += product->rank;
  }
  return {catalog_.add(down), catalog_.add(up)};
}

void Adapters::refuse_unapplied() const {
  for (const Target& target : targets_) {
    if (target.is_applied) continue;
    fail(Status::unsupported, "gatefuse applies no adapter to ", target.product->label,
         "; merge the adapter into the model, or train one for the projections of attention");
  }
}

}  // namespace gatefuse::blocks
