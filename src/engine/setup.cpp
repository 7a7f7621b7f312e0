#include "engine/setup.h"

#include <bit>
#include <utility>

#include "base/cgroup.h"
#include "base/cpu_allowance.h"
#include "base/host.h"
#include "base/thread_pool.h"
#include "device/arena.h"
#include "engine/buffers.h"
#include "engine/division.h"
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

// A GPU that is named several times has its memory only once.
size_t budget_of(const Device& device, const Options& options, size_t namings) {
  const DeviceInfo& info = device.info();
  if (info.host_memory && options.device_budget != 0) return options.device_budget;
  const size_t free = info.host_memory ? host_memory_bytes() : device.free_memory() / namings;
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
  Planner(const models::Model& model, const Device& device, const Gpus& companions, const Options& options,
          Keeper keeper)
      : model_(model), device_(device), info_(device.info()), options_(options), keeper_(keeper) {
    for (const std::shared_ptr<Device>& companion : companions) working_.companions.push_back({companion});
    const std::vector<Share*> shares = working_.shares();
    for (Share* share : shares) {
      const Device& own = device_of(*share);
      const auto namings = std::ranges::count(
          shares, own.info().name, [&](const Share* other) { return device_of(*other).info().name; });
      share->budget = budget_of(own, options, namings);
    }
  }

  Setup plan() {
    const Amounts most = wishes();
    Amounts amounts{most.context, std::max(options_.sequences, 1), options_.cache_tokens,
                    std::min<int64_t>(most.checkpoints, 2)};
    const Setup blank = working_;
    // Whole layers on the CPU take a little less than any cache, but are slower and give other bits.
    if (!find_least(blank, most, amounts, true) && least_.cache_slots() != 0 &&
        !options_.arithmetic.batch_invariant)
      find_least(blank, most, amounts, false);
    refuse_unless_it_fits(least_);

    // In eighths of the memory that is left. Some of it stays for other programs, and more of a CPU's.
    const size_t whole = info_.host_memory ? 6 : 7;
    raise(amounts, amounts.draft_states, most.draft_states / 4, 1, 1);
    raise(amounts, amounts.sequences, most.sequences, 1, 2);
    raise(amounts, amounts.checkpoints, most.checkpoints, 1, 3);
    raise(amounts, amounts.draft_states, most.draft_states / 2, 1, 3);
    raise(amounts, amounts.context, most.context, shortest_context, whole);
    raise(amounts, amounts.cache_tokens, most.cache_tokens, shortest_context, whole);
    raise(amounts, amounts.draft_states, most.draft_states, 1, whole);

    Setup setup = sized(amounts);
    if (setup.chunk_tokens != working_.chunk_tokens || setup.sequences != working_.sequences)
      plan_scratch(setup);
    for (Share* share : setup.shares()) {
      if (share->placement.cache) finish_cache(setup, *share);
    }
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

  // Halves the steps, and a context that was not given, until the model fits. Returns whether it does.
  bool find_least(const Setup& blank, const Amounts& most, Amounts& amounts, bool keeps_cache) {
    for (int context = useful_context; context >= shortest_context; context /= 2) {
      if (options_.context == 0) amounts.context = std::min<int64_t>(most.context, context);
      // An expert's weights are read once for each chunk. Caches and memory set the upper end.
      longest_chunk_ = options_.chunk_tokens != 0 ? options_.chunk_tokens
                                                  : std::min(context / 2, info_.host_memory ? 1024 : 4096);
      working_ = blank;
      working_ = sized(most);
      plan_scratch(working_);
      if (!working_.companions.empty()) divide_layers(amounts);
      place_weights_beside(amounts, keeps_cache);
      least_ = sized(amounts);
      if (std::ranges::all_of(least_.shares(),
                              [&](const Share* share) { return fits(*share, share->budget); }))
        return true;
    }
    return false;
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
  Setup sized(const Amounts& amounts) const {
    Setup setup = working_;
    setup.context = static_cast<int>(amounts.context);
    setup.sequences = static_cast<int>(amounts.sequences);
    setup.page_tokens = page_tokens();
    setup.kv_type = options_.kv_type;
    setup.cache_tokens = keeper_ == Keeper::caller ? amounts.context * amounts.sequences
                                                   : std::max(amounts.cache_tokens, amounts.context);
    setup.chunk_tokens =
        static_cast<int>(std::min<int64_t>(longest_chunk_, amounts.context * amounts.sequences));
    setup.checkpoints = static_cast<int>(amounts.checkpoints);
    setup.draft_states = static_cast<int>(amounts.draft_states);
    setup.table_rows = keeper_ == Keeper::scheduler ? setup.sequences : 0;
    setup.threads = threads_;
    setup.arithmetic = options_.arithmetic;
    setup.items.clear();
    for (const state::PoolKind& pool : model_.state.pools) setup.items.push_back(items_of(pool, setup));
    count_bytes(model_, setup);
    return setup;
  }

  const Device& device_of(const Share& share) const { return share.companion ? *share.companion : device_; }

  void plan_scratch(Setup& setup) const {
    for (Share* share : setup.shares())
      share->scratch_bytes = scratch_bytes_of(model_, device_of(*share), setup);
    count_bytes(model_, setup);
  }

  bool fits(const Share& share, size_t bytes) const {
    return share.device_bytes() <= bytes && share.largest_piece <= device_of(share).info().largest_allocation;
  }

  // Whether each device needs no more than so many eighths of what the least setup leaves it.
  bool fits(const Amounts& amounts, size_t eighths) const {
    const Setup setup = sized(amounts);
    return std::ranges::equal(setup.shares(), least_.shares(), [&](const Share* share, const Share* least) {
      return fits(*share, least->device_bytes() + (least->budget - least->device_bytes()) / 8 * eighths);
    });
  }

  static size_t room_beside(const Share& share) {
    return share.budget - std::min(share.budget, share.state_bytes + share.working_bytes);
  }

  // A GPU that gets no layer takes no part.
  void divide_layers(const Amounts& amounts) {
    const auto no_layers = std::make_shared<Portion>();
    for (size_t part = 0; part < model_.state.parts.size(); ++part) no_layers->parts_elsewhere.insert(part);
    const std::vector<Share*> shares = working_.shares();
    for (Share* share : shares) share->portion = no_layers;
    const Setup setup = sized(amounts);
    std::vector<size_t> rooms;
    for (const Share* share : setup.shares()) rooms.push_back(room_beside(*share));
    const auto portions = divide(model_, setup, rooms, std::max(options_.host_layers.value_or(0), 0));
    for (size_t index = 0; index < shares.size(); ++index) shares[index]->portion = portions[index];
    std::erase_if(working_.companions, [](const Share& share) { return !share.portion; });
  }

  void place_weights_beside(const Amounts& amounts, bool keeps_cache) {
    const Setup setup = sized(amounts);
    const std::vector<const Share*> shares = setup.shares();
    for (size_t index = 0; index < shares.size(); ++index) {
      const Share& share = *shares[index];
      const weights::Catalog& catalog = weights_of(share, model_);
      std::optional<int> host_layers = options_.host_layers;
      if (host_layers) host_layers = std::max(*host_layers - static_cast<int>(catalog.first_feed_forward), 0);
      working_.shares()[index]->placement =
          weights::plan_placement(catalog, device_of(share),
                                  {.room = room_beside(share),
                                   .host_layers = host_layers,
                                   .cache_bytes = options_.expert_cache_bytes,
                                   .keeps_cache = keeps_cache,
                                   .tokens = setup.chunk_tokens,
                                   .threads = threads_,
                                   .arithmetic = options_.arithmetic});
    }
  }

  // The cache takes all that is left. The workspace depends a little on its slots.
  void finish_cache(Setup& setup, Share& share) const {
    const weights::Catalog& catalog = weights_of(share, model_);
    const Device& device = device_of(share);
    const auto fill = [&] {
      if (options_.expert_cache_bytes == 0)
        weights::fill_room(share.placement, catalog, device.info(), room_beside(share));
    };
    fill();
    share.scratch_bytes += round_up(weights::added_workspace_bytes(share.placement.cache, catalog, device,
                                                                   setup.chunk_tokens, setup.arithmetic),
                                    Arena::alignment);
    count_bytes(model_, setup);
    fill();
  }

  void refuse_unless_it_fits(const Setup& setup) const {
    const auto require_room = [&](const std::string& where, size_t needed, size_t room) {
      if (needed <= room) return;
      throw DoesNotFit(join_text("the model needs ", size_text(needed), " on ", where,
                                 ", which has room for ", size_text(room), " (",
                                 setup_text(model_, device_, setup), "; sequences: ", setup.sequences, ")"));
    };
    size_t host_weight_bytes = 0;
    for (const Share* share : setup.shares()) {
      require_room(device_of(*share).info().name, share->device_bytes(), share->budget);
      host_weight_bytes += share->placement.host_weight_bytes;
    }
    if (const size_t room = host_memory_bytes(); room != 0) require_room("cpu", host_weight_bytes, room);
    for (const Share* share : setup.shares()) {
      const DeviceInfo& info = device_of(*share).info();
      if (share->largest_piece <= info.largest_allocation) continue;
      fail(Status::out_of_memory, "the cache or the working memory needs ", share->largest_piece,
           " bytes in one piece, and the driver of ", info.name, " allows ", info.largest_allocation,
           "; take a smaller --context, or fewer sequences");
    }
  }

  // Raises one of the amounts to `most`, or else by as many steps as fit.
  void raise(const Amounts& amounts, int64_t& amount, int64_t most, int64_t step, size_t eighths) const {
    const int64_t least = std::exchange(amount, most);
    if (fits(amounts, eighths)) return;
    int64_t fitting = 0;
    for (int64_t too_many = divide_up(most - least, step); fitting + 1 < too_many;) {
      const int64_t middle = (fitting + too_many) / 2;
      amount = least + middle * step;
      (fits(amounts, eighths) ? fitting : too_many) = middle;
    }
    amount = least + fitting * step;
  }

  const models::Model& model_;
  const Device& device_;
  const DeviceInfo& info_;
  const Options& options_;
  Keeper keeper_;
  int threads_ = options_.threads != 0 ? options_.threads : cpu_allowance();
  int longest_chunk_ = 0;
  Setup working_;
  Setup least_;  // the smallest that will do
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
  Gpus companions;
  // The device owns those that were named with it.
  for (const std::unique_ptr<Device>& named : device.companions)
    companions.emplace_back(named.get(), [](Device*) {});
  const auto try_to_plan = [&](const Options& tried) -> std::optional<Setup> {
    try {
      return Planner(model, device, companions, tried, keeper).plan();
    } catch (const Error&) {
      return {};
    }
  };
  const auto fits = [&](const Options& tried) { return try_to_plan(tried).has_value(); };
  if (options.further_gpus && companions.empty()) {
    const std::optional<Setup> alone = try_to_plan(options);
    if (alone && alone->cache_slots() == 0 && (options.host_layers || alone->host_layers() == 0))
      return *alone;
    companions = options.further_gpus();
    if (const std::optional<Setup> shared = companions.empty() ? std::nullopt : try_to_plan(options))
      return *shared;
    if (alone) return *alone;
  }
  try {
    return Planner(model, device, companions, options, keeper).plan();
  } catch (const DoesNotFit& error) {
    fail(error.status(), error.what(), "; ", way_to_fit(options, device.info(), fits));
  }
}

}  // namespace gatefuse::engine
