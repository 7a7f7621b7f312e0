#include "engine/setup.h"

#include <bit>
#include <utility>

#include "base/cgroup.h"
#include "base/cpu_allowance.h"
#include "base/host.h"
#include "base/thread_pool.h"
#include "engine/footprint.h"

namespace gatefuse::engine {
namespace {

constexpr int longest_context = 1 << 24;
// Unless a context is given, experts move to the CPU to make room for the first, and the second is the least
// with which a model is of any use.
constexpr int useful_context = 8192;
constexpr int shortest_context = 256;
constexpr int default_sequences = 16;
constexpr int most_checkpoints = 16;
constexpr int64_t most_draft_states = 16;
// For the driver: recordings, code, and the rounding of allocations.
constexpr size_t reserved_bytes = size_t{384} << 20;

struct DoesNotFit : Error {
  explicit DoesNotFit(const std::string& sizes) : Error(Status::out_of_memory, sizes) {}
};

void check_options(const models::Model& model, const Options& options) {
  const Checker checker("model", Scrutiny::shapes);
  const auto count = [&](const char* name, int64_t given, int64_t most) {
    checker.require(given >= 0 && given <= most, name, "expected 1 to ", most, ", or 0 for the default, got ",
                    given);
  };
  options.arithmetic.check(checker);
  count("threads", options.threads, ThreadPool::most_threads);
  count("context", options.context, longest_context);
  count("sequences", options.sequences, 4096);
  count("chunk_tokens", options.chunk_tokens, 1 << 16);
  count("cache_tokens", options.cache_tokens, 1 << 30);
  checker.require(options.cache_tokens == 0 || options.cache_tokens >= options.context, "cache_tokens",
                  "expected at least the context's ", options.context, ", got ", options.cache_tokens);
  const int page = options.page_tokens;
  checker.require(
      page == 0 || (page >= smallest_page_tokens && std::has_single_bit(static_cast<unsigned>(page))),
      "page_tokens", "expected a power of two from ", smallest_page_tokens, " on, got ", page);
  checker.require(options.kv_type == Type::f16 || options.kv_type == Type::q8_0, "kv_type",
                  "expected F16 or Q8_0, got ", options.kv_type);
  const int block = type_info(options.kv_type).block_values;
  for (const state::Part& part : model.state.parts) {
    if (model.state.pools[part.pool].is_recurrent || part.shape.back() % block == 0) continue;
    fail(Status::unsupported, "model: kv_type: ", options.kv_type,
         " needs heads whose size is a multiple of ", block, ", and this model's is ", part.shape.back(),
         "; take F16");
  }
}

size_t budget_of(const Device& device, const Options& options) {
  const DeviceInfo& info = device.info();
  if (info.host_memory && options.device_budget != 0) return options.device_budget;
  const size_t free = info.host_memory ? host_memory_bytes() : device.free_memory();
  const size_t usable = info.memory_bytes == 0 ? SIZE_MAX : free - std::min(free / 4, reserved_bytes);
  const size_t cap =
      options.gpu_budget != 0 && !info.host_memory ? options.gpu_budget : options.device_budget;
  return cap != 0 ? std::min(cap, usable) : usable;
}

// What may grow with the memory.
struct Amounts {
  int64_t context;
  int64_t sequences;
  int64_t cache_tokens;  // counts as at least the context
  int64_t checkpoints;
  int64_t draft_states = 0;
};

class Planner {
 public:
  Planner(const models::Model& model, const Device& device, const Options& options, Keeper keeper)
      : model_(model), device_(device), info_(device.info()), options_(options), keeper_(keeper) {}

  Setup plan() {
    const Amounts most = wishes();
    working_ = sized(most);
    plan_working_memory(model_, device_, working_);

    Amounts amounts{most.context, std::max(options_.sequences, 1), options_.cache_tokens,
                    std::min<int64_t>(most.checkpoints, 2)};
    for (const int context : {useful_context, shortest_context}) {
      if (options_.context == 0) amounts.context = std::min<int64_t>(most.context, context);
      place_weights_beside(amounts);
      if (fits(amounts, budget_)) break;
    }
    refuse_unless_it_fits(amounts);

    // Some of the memory is left to other programs, and more of a CPU's.
    const size_t least = sized(amounts).device_bytes();
    const size_t eighth = (budget_ - least) / 8;
    const size_t whole = least + (info_.host_memory ? 6 : 7) * eighth;
    raise(amounts, amounts.draft_states, most.draft_states / 4, 1, least + eighth);
    raise(amounts, amounts.sequences, most.sequences, 1, least + 2 * eighth);
    raise(amounts, amounts.checkpoints, most.checkpoints, 1, least + 3 * eighth);
    raise(amounts, amounts.draft_states, most.draft_states / 2, 1, least + 3 * eighth);
    raise(amounts, amounts.context, most.context, shortest_context, whole);
    raise(amounts, amounts.cache_tokens, most.cache_tokens, shortest_context, whole);
    raise(amounts, amounts.draft_states, most.draft_states, 1, whole);

    Setup setup = sized(amounts);
    if (setup.chunk_tokens != working_.chunk_tokens || setup.sequences != working_.sequences) {
      plan_working_memory(model_, device_, setup);
      count_bytes(model_, setup);
    }
    if (setup.placement.own.cache) finish_cache(setup);
    setup.text = setup_text(model_, device_, setup);
    return setup;
  }

 private:
  int page_tokens() const { return options_.page_tokens != 0 ? options_.page_tokens : 128; }

  Amounts wishes() const {
    const bool is_scheduled = keeper_ == Keeper::scheduler;
    Amounts most{options_.context, options_.sequences, options_.cache_tokens,
                 is_scheduled && model_.is_recurrent() ? most_checkpoints : 0};
    if (most.checkpoints != 0 && options_.draft != "none") most.draft_states = most_draft_states;
    if (most.context == 0) most.context = std::min(model_.trained_context, longest_context);
    if (is_scheduled && most.cache_tokens != 0) most.context = std::min(most.context, most.cache_tokens);
    if (most.cache_tokens == 0)
      most.cache_tokens = round_up(most.context, int64_t{page_tokens()}) * most.sequences;
    if (most.sequences == 0) most.sequences = is_scheduled ? default_sequences : 1;
    return most;
  }

  int64_t items_of(const state::PoolKind& pool, const Setup& setup) const {
    const int64_t page = setup.page_tokens;
    if (pool.is_recurrent) return setup.sequences + setup.checkpoints + setup.draft_states;
    if (keeper_ == Keeper::caller) return setup.sequences * divide_up(int64_t{setup.context}, page);
    const int64_t all = divide_up(setup.cache_tokens, page);
    if (pool.window == 0) return all;
    // Each window may begin and end within a page. One chunk is for the step, and one for what is kept.
    return std::min(all, setup.sequences * (divide_up(pool.window, page) + 2) +
                             2 * divide_up(int64_t{setup.chunk_tokens}, page));
  }

  // With the working memory of the largest wishes.
  Setup sized(const Amounts& amounts, size_t* largest_piece = nullptr) const {
    Setup setup = working_;
    setup.context = static_cast<int>(amounts.context);
    setup.sequences = static_cast<int>(amounts.sequences);
    setup.page_tokens = page_tokens();
    setup.kv_type = options_.kv_type;
    setup.cache_tokens = keeper_ == Keeper::caller ? amounts.context * amounts.sequences
                                                   : std::max(amounts.cache_tokens, amounts.context);
    // An expert's weights are read once for each chunk. Caches and memory set the upper end.
    const int chunk = options_.chunk_tokens != 0 ? options_.chunk_tokens : info_.host_memory ? 1024 : 4096;
    setup.chunk_tokens = static_cast<int>(std::min<int64_t>(chunk, amounts.context * amounts.sequences));
    setup.checkpoints = static_cast<int>(amounts.checkpoints);
    setup.draft_states = static_cast<int>(amounts.draft_states);
    setup.table_rows = keeper_ == Keeper::scheduler ? setup.sequences : 0;
    setup.threads = threads_;
    setup.arithmetic = options_.arithmetic;
    setup.items.clear();
    for (const state::PoolKind& pool : model_.state.pools) setup.items.push_back(items_of(pool, setup));
    const size_t largest = count_bytes(model_, setup);
    if (largest_piece != nullptr) *largest_piece = largest;
    return setup;
  }

  bool fits(const Amounts& amounts, size_t bytes) const {
    size_t largest_piece = 0;
    return sized(amounts, &largest_piece).device_bytes() <= bytes &&
           largest_piece <= info_.largest_allocation;
  }

  void place_weights_beside(const Amounts& amounts) {
    const Setup setup = sized(amounts);
    weights::PlacementWishes placing{.room = room_beside(setup),
                                     .host_layers = options_.host_layers,
                                     .cache_bytes = options_.expert_cache_bytes,
                                     .tokens = setup.chunk_tokens,
                                     .threads = threads_,
                                     .arithmetic = options_.arithmetic};
    for (const auto& companion : device_.companions)
      placing.companion_rooms.push_back(budget_of(*companion, options_));
    working_.placement = weights::plan_placement(model_.weights, device_, placing);
  }

  size_t room_beside(const Setup& setup) const {
    return budget_ - std::min(budget_, setup.state_bytes + setup.working_bytes);
  }

  // The cache takes all that is left. The workspace depends a little on its slots.
  void finish_cache(Setup& setup) const {
    const auto fill = [&] {
      if (options_.expert_cache_bytes == 0)
        weights::fill_room(setup.placement, model_.weights, info_, room_beside(setup));
    };
    fill();
    setup.workspace_bytes = std::max(setup.workspace_bytes,
                                     weights::workspace_bytes_of(setup.placement.own, model_.weights, device_,
                                                                 setup.chunk_tokens, setup.arithmetic));
    count_bytes(model_, setup);
    fill();
  }

  void refuse_unless_it_fits(const Amounts& amounts) const {
    size_t largest_piece = 0;
    const Setup setup = sized(amounts, &largest_piece);
    const auto require_room = [&](const std::string& where, size_t needed, size_t room) {
      if (needed <= room) return;
      throw DoesNotFit(join_text("the model needs ", size_text(needed), " on ", where,
                                 ", which has room for ", size_text(room), " (",
                                 setup_text(model_, device_, setup), "; sequences: ", setup.sequences, ")"));
    };
    require_room(info_.name, setup.device_bytes(), budget_);
    if (const size_t room = host_memory_bytes(); room != 0)
      require_room("cpu", setup.placement.host_weight_bytes, room);
    if (largest_piece <= info_.largest_allocation) return;
    fail(Status::out_of_memory, "the cache or the working memory needs ", largest_piece,
         " bytes in one piece, and the driver of ", info_.name, " allows ", info_.largest_allocation,
         "; take a smaller --context, or fewer sequences");
  }

  // Raises one of the amounts to `most`, or else by as many steps as fit the bytes.
  void raise(const Amounts& amounts, int64_t& amount, int64_t most, int64_t step, size_t bytes) const {
    const int64_t least = std::exchange(amount, most);
    if (fits(amounts, bytes)) return;
    int64_t fitting = 0;
    for (int64_t too_many = divide_up(most - least, step); fitting + 1 < too_many;) {
      const int64_t middle = (fitting + too_many) / 2;
      amount = least + middle * step;
      (fits(amounts, bytes) ? fitting : too_many) = middle;
    }
    amount = least + fitting * step;
  }

  const models::Model& model_;
  const Device& device_;
  const DeviceInfo& info_;
  const Options& options_;
  Keeper keeper_;
  int threads_ = options_.threads != 0 ? options_.threads : cpu_allowance();
  size_t budget_ = budget_of(device_, options_);
  Setup working_;
};

// Names only settings that are enough.
std::string way_to_fit(Options options, const DeviceInfo& device,
                       const std::function<bool(const Options&)>& fits) {
  if (std::exchange(options.host_layers, std::nullopt) && fits(options))
    return "leave it to gatefuse how many experts stay on the CPU, or take a smaller quantization";
  if (std::exchange(options.cache_tokens, 0) != 0 && fits(options)) return "choose fewer cache_tokens";
  const bool several = std::exchange(options.sequences, 1) > 1;
  options.context = shortest_context;
  if (fits(options))
    return join_text("choose a smaller context", several ? " or fewer sequences" : "",
                     ", or take a smaller quantization");
  const bool limited = cgroup_memory_limit() == host_memory_bytes();
  return join_text("take a smaller quantization or model", device.host_memory ? "" : ", or another device",
                   limited ? ", or raise the memory limit of the container (cgroup)" : "");
}

}  // namespace

Setup plan_setup(const models::Model& model, const Device& device, const Options& options, Keeper keeper) {
  check_options(model, options);
  const auto fits = [&](const Options& tried) {
    try {
      Planner(model, device, tried, keeper).plan();
      return true;
    } catch (const Error&) {
      return false;
    }
  };
  try {
    return Planner(model, device, options, keeper).plan();
  } catch (const DoesNotFit& error) {
    fail(error.status(), error.what(), "; ", way_to_fit(options, device.info(), fits));
  }
}

}  // namespace gatefuse::engine
