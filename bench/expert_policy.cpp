// The expert cache's hit rate on traces from routing_trace.py, beside LRU's and the optimum.
#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "base/mapped_file.h"
#include "command.h"
#include "npy.h"
#include "ops/route.h"
#include "text.h"
#include "weights/cache/policy.h"

namespace gatefuse::bench {
namespace {

// A visit is one token in one layer.
struct Trace {
  explicit Trace(const std::string& path) {
    const cli::NpyArray array = cli::parse_npy(MappedFile(path).bytes());
    const auto is_id = [](float value) { return value >= 0 && value < max_experts; };
    if (array.shape.size() != 3 || array.values.empty() || !std::ranges::all_of(array.values, is_id))
      fail(Status::bad_file, path, ": expected the ids of experts as [tokens, layers, experts used]");
    layers = static_cast<int>(array.shape[1]);
    top_k = static_cast<int>(array.shape[2]);
    ids.assign(array.values.begin(), array.values.end());
    experts = std::ranges::max(ids) + 1;
  }

  int key(size_t index) const { return static_cast<int>(index / top_k % layers) * experts + ids[index]; }

  int layers;
  int top_k;
  int experts;
  std::vector<int32_t> ids;
};

int64_t hits_of_gatefuse(const Trace& trace, int slots, const weights::Costs* costs) {
  constexpr int64_t expert_bytes = 2'000'000;
  weights::CachePolicy policy(trace.layers, trace.experts, slots);
  std::vector<int32_t> places(trace.top_k);
  int64_t hits = 0;
  for (size_t visit = 0; visit < trace.ids.size() / trace.top_k; ++visit) {
    const weights::Choices choices{static_cast<int>(visit % trace.layers),
                                   std::span(trace.ids).subspan(visit * trace.top_k, trace.top_k),
                                   trace.top_k, expert_bytes, 0};
    policy.note(choices);
    hits += policy.place(choices, costs, places).counts.hits;
  }
  return hits;
}

// Each use gives its expert a rank. After each visit, the lowest go.
int64_t hits_by_rank(const Trace& trace, int slots, const std::vector<int64_t>& ranks) {
  std::set<std::pair<int64_t, int>> held;
  std::vector<int64_t> rank_of(static_cast<size_t>(trace.layers) * trace.experts);
  int64_t hits = 0;
  for (size_t index = 0; index < trace.ids.size(); ++index) {
    const int key = trace.key(index);
    hits += static_cast<int64_t>(held.erase({rank_of[key], key}));
    held.emplace(rank_of[key] = ranks[index], key);
    while ((index + 1) % trace.top_k == 0 && std::ssize(held) > slots) held.erase(held.begin());
  }
  return hits;
}

int64_t hits_of_lru(const Trace& trace, int slots) {
  std::vector<int64_t> ranks(trace.ids.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return hits_by_rank(trace, slots, ranks);
}

// Belady's rule: the expert that is needed last goes first.
int64_t most_hits(const Trace& trace, int slots) {
  std::vector<int64_t> ranks(trace.ids.size());
  std::vector<int64_t> next_use(static_cast<size_t>(trace.layers) * trace.experts, INT64_MAX);
  for (size_t index = ranks.size(); index-- != 0;)
    ranks[index] = -std::exchange(next_use[trace.key(index)], static_cast<int64_t>(index));
  return hits_by_rank(trace, slots, ranks);
}

int compare(const std::vector<std::string>& paths) {
  const weights::Costs costs(50e9);
  cli::Table table("lrrrrr");
  table.add({"trace", "cached", "LRU", "gatefuse", "with the CPU", "optimum"});
  for (const std::string& path : paths) {
    const Trace trace(path);
    const auto share = [&](int64_t hits) {
      return cli::number_text(100 * static_cast<double>(hits) / static_cast<double>(trace.ids.size())) + "%";
    };
    for (const int eighths : {1, 2, 4, 6}) {
      const int slots = std::max(trace.layers * trace.experts * eighths / 8, 2 * trace.top_k);
      table.add({path, join_text(eighths, "/8"), share(hits_of_lru(trace, slots)),
                 share(hits_of_gatefuse(trace, slots, nullptr)),
                 share(hits_of_gatefuse(trace, slots, &costs)), share(most_hits(trace, slots))});
    }
  }
  table.print();
  return cli::succeeded;
}

}  // namespace
}  // namespace gatefuse::bench

int main(int argument_count, char** arguments) {
  using namespace gatefuse;
  std::vector<std::string> paths;
  return cli::run_program({"gatefuse-expert-policy",
                           "Replay traces of routing through the expert cache's policy",
                           {{.name = "TRACES",
                             .value = "FILE,...",
                             .help = "From routing_trace.py",
                             .target = &paths,
                             .required = true}},
                           [&] { return bench::compare(paths); }},
                          argument_count, arguments);
}
