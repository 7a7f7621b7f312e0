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

void require_fit(const Lora& product, int64_t rows, int64_t columns) {
  if (product.rank < 1 || product.rank > INT16_MAX || product.first_row < 0 || product.rows < 1 ||
      product.rows > rows - product.first_row || std::ssize(product.down) != product.rank * columns ||
      std::ssize(product.up) != product.rows * product.rank) {
    fail(Status::invalid_argument, "the adapter's ", product.label, " does not fit the model's ",
         in_quotes(product.weight));
  }
}

}  // namespace

Adapters::Adapters(const gguf::File& file, weights::Catalog& catalog, std::span<const Lora> products)
    : catalog_(catalog) {
  if (!products.empty() && is_folded(file))
    fail(Status::unsupported, file.label(), ": gatefuse applies no adapter to folded weights");
  for (const Lora& product : products) {
    Target& target = targets_.emplace_back();
    target.product = &product;
    const gguf::TensorInfo* info = file.find_tensor(product.weight);
    if (info == nullptr) continue;
    const Tensor matrix = file.view(*info);
    require_fit(product, matrix.rank == 2 ? matrix.rows() : 0, matrix.columns());
    target.places.push_back({matrix.slice(0, product.first_row, product.rows)});
  }
}

bool Adapters::touches(const weights::Projections& projections) const {
  for (const Target& target : targets_) {
    for (const Place& place : target.places) {
      for (const Projection& projection : projections) {
        if (overlap(projection.weight, place.rows).rows != 0) return true;
      }
    }
  }
  return false;
}

void Adapters::follow(const Tensor& rows, const Tensor& copy) {
  for (Target& target : targets_) {
    if (target.places.empty()) continue;
    if (const Overlap shared = overlap(rows, target.places.front().rows); shared.rows != 0)
      target.places.push_back({copy.slice(0, shared.in_first, shared.rows), shared.in_second});
  }
}

const Lora* Adapters::take(const std::string& weight, int64_t rows, int64_t columns) {
  for (Target& target : targets_) {
    if (target.product->weight != weight) continue;
    require_fit(*target.product, rows, columns);
    target.is_applied = true;
    return target.product;
  }
  return nullptr;
}

// The downs lie one below the other, and the ups along a diagonal.
SideProduct Adapters::beside(const weights::Projections& projections) {
  std::vector<std::pair<const Lora*, std::vector<Overlap>>> found;
  int64_t ranks = 0;
  for (Target& target : targets_) {
    std::vector<Overlap> runs;
    int64_t first_row = 0;
    for (const Projection& projection : projections) {
      for (const Place& place : target.places) {
        if (const Overlap shared = overlap(projection.weight, place.rows); shared.rows != 0)
          runs.push_back({first_row + shared.in_first, place.first + shared.in_second, shared.rows});
      }
      first_row += projection.weight.rows();
    }
    if (runs.empty()) continue;
    found.emplace_back(target.product, std::move(runs));
    ranks += target.product->rank;
    target.is_applied = true;
  }
  if (found.empty()) return {};

  int64_t rows = 0;
  for (const Projection& projection : projections) rows += projection.weight.rows();
  ranks = round_up(ranks, Adapter::rank_step);
  const Tensor down = catalog_.allocate(Type::f16, std::array{ranks, projections.front().weight.columns()});
  const Tensor up = catalog_.allocate(Type::f16, std::array{rows, ranks});
  int64_t first = 0;
  for (const auto& [product, runs] : found) {
    std::ranges::copy(product->down, reinterpret_cast<uint16_t*>(down.at(first)));
    for (const Overlap& run : runs) {
      for (int64_t row = 0; row < run.rows; ++row) {
        std::copy_n(&product->up[(run.in_second + row) * product->rank], product->rank,
                    reinterpret_cast<uint16_t*>(up.at(run.in_first + row)) + first);
      }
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
