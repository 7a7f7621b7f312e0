#include "weights/cache/expert_cache.h"

#include <utility>

namespace gatefuse::weights {
namespace {

constexpr size_t measured_bytes = size_t{32} << 20;
// Of the time for which the link was free. What is copied past that time may be of no use, and delays the
// rest.
constexpr double share_used_ahead = 0.95;

template <class Value>
Tensor choices_at(Value* values, const MoeLayer& layer) {
  return Tensor::dense(values, std::is_same_v<Value, float> ? Type::f32 : Type::i32,
                       {layer.x.shape[0], layer.weights.routing.top_k});
}

// A scale's tensor has no stride.
std::byte* expert_in(const Tensor& part, int expert, size_t bytes) {
  return part.rank == 1 ? part.at() + expert * bytes : part.at(expert);
}

}  // namespace

ExpertCache::ExpertCache(const Catalog& file, const Catalog& placed, const CacheLayout& layout,
                         Device& device, const Execution& execution, HostExperts& host,
                         const CacheSettings& settings)
    : device_(device),
      execution_(execution),
      host_(host),
      arithmetic_(settings.arithmetic),
      layers_(layers_of(file, placed, layout)),
      device_memory_(device.allocate(Exchange(file, layout, settings.tokens).device_bytes)),
      staging_memory_(device.allocate_staging(Exchange(file, layout, settings.tokens).staging_bytes)),
      exchange_(file, layout, settings.tokens, device_memory_.get(), staging_memory_.get()),
      link_(open_link(settings.may_pin)),
      short_costs_(measure_link(true)),
      prompt_costs_(short_costs_),
      rate_ahead_(measure_link(false)) {
  for (const PoolLayout& pool : layout.pools) {
    int64_t experts = 0;
    for (const size_t layer : pool.layers)
      experts = std::max(experts, file.feed_forwards[layer].weights.experts.count());
    policies_.emplace_back(static_cast<int>(pool.layers.size()), static_cast<int>(experts), pool.slots);
  }
  if (!settings.may_relay || !device.info().relays) return;
  relay_tokens_ = count_relay_tokens();
  const Relay::Notes notes{};
  device.upload(exchange_.relay.notes, &notes, sizeof(notes), execution.stream);
  relay_thread_.emplace(exchange_.relay, exchange_.relay_choices, mutex_,
                        [this](Relay::Signal question) { answer(question); });
}

std::map<int, ExpertCache::Layer> ExpertCache::layers_of(const Catalog& file, const Catalog& placed,
                                                         const CacheLayout& layout) {
  std::map<int, Layer> layers;
  for (size_t pool = 0; pool < layout.pools.size(); ++pool) {
    int index = 0;
    for (const size_t block : layout.pools[pool].layers) {
      Experts stored = file.feed_forwards[block].weights.experts;
      Experts pooled = placed.feed_forwards[block].weights.experts;
      Layer layer{&file.feed_forwards[block], pool, index++, {}, static_cast<int64_t>(bytes_of_one(stored))};
      const std::vector<Tensor*> banks = parts_of(pooled);
      for (const Tensor* part : parts_of(stored))
        layer.parts.push_back(
            {*part, *banks[layer.parts.size()], static_cast<size_t>(part->bytes() / stored.count())});
      layers.emplace(static_cast<int>(block), std::move(layer));
    }
  }
  return layers;
}

std::vector<Copy> ExpertCache::copies_of(const Layer& layer, std::span<const Fill> fills) {
  std::vector<Copy> copies;
  copies.reserve(fills.size() * layer.parts.size());
  for (const auto [expert, slot] : fills) {
    for (const auto& [file, bank, bytes] : layer.parts)
      copies.push_back({expert_in(bank, slot, bytes), expert_in(file, expert, bytes), bytes});
  }
  return copies;
}

size_t ExpertCache::staged_bytes(const Layer& layer) {
  size_t bytes = 0;
  for (const Part& part : layer.parts) bytes += Link::staged_bytes(part.bytes);
  return bytes;
}

Link ExpertCache::open_link(bool may_pin) const {
  std::vector<Tensor> sources;
  size_t largest = 0;
  for (const auto& [block, layer] : layers_) {
    for (const Part& part : layer.parts) sources.push_back(part.file);
    largest = std::max(largest, staged_bytes(layer));
  }
  return {device_, host_, sources, may_pin, largest};
}

// With real experts, since copies of their size are slower than one long one. The slots still count as empty.
double ExpertCache::measure_link(bool is_awaited) {
  const Layer& layer = layers_.begin()->second;
  const auto wanted = static_cast<int64_t>(std::max<size_t>(measured_bytes / staged_bytes(layer), 1));
  const int64_t count =
      std::min({wanted, layer.parts.front().file.shape[0], layer.parts.front().bank.shape[0]});
  std::vector<Fill> fills(count);
  for (int expert = 0; expert < count; ++expert) fills[expert] = {expert, expert};
  return link_.measure(copies_of(layer, fills), is_awaited);
}

// The relay makes all copies of a layer at once. Without the CPU, even a step of nothing but misses must fit.
int ExpertCache::count_relay_tokens() const {
  size_t tokens = exchange_.relay_tokens;
  for (const auto& [block, layer] : layers_) {
    const MoeWeights& weights = layer.file->weights;
    if (weights.experts.hidden_size() % 4 != 0 || block > UINT16_MAX) return 0;
    size_t experts = link_.reachable_bytes() / staged_bytes(layer);
    if (arithmetic_.batch_invariant)
      experts = std::min<size_t>(experts, policies_[layer.pool].table().replaceable_slots());
    if (std::cmp_less(experts, weights.experts.count()))
      tokens = std::min(tokens, experts / weights.routing.top_k);
  }
  return static_cast<int>(tokens);
}

RelayAccess ExpertCache::relay_access() const { return {&exchange_.relay, exchange_.places, relay_tokens_}; }

CacheCounts ExpertCache::counts() const {
  const std::lock_guard lock(counts_mutex_);
  return counts_;
}

// A prompt's sums take as long on the link as a dozen experts. The GPU's own travel as BF16 too.
Type ExpertCache::sum_type(int64_t tokens) const {
  return tokens > CachePolicy::most_short_tokens && arithmetic_.precision == Precision::fast ? Type::bf16
                                                                                             : Type::f32;
}

Choices ExpertCache::note_choices(const Layer& layer, int tokens) {
  const MoeWeights& weights = layer.file->weights;
  const Choices choices{layer.index,
                        {exchange_.host.ids, static_cast<size_t>(tokens) * weights.routing.top_k},
                        weights.routing.top_k,
                        layer.expert_bytes,
                        row_bytes(sum_type(tokens), weights.experts.hidden_size())};
  if (std::ranges::any_of(choices.ids, [&](int32_t id) { return id < 0 || id >= weights.experts.count(); }))
    fail(Status::device_error, device_.info().name, " chose an expert that the layer does not have");
  policies_[layer.pool].note(choices);
  return choices;
}

Decision ExpertCache::decide(const Layer& layer, const Choices& choices, Costs& costs, int32_t* places) {
  // The CPU rounds in its own way.
  Decision decision = policies_[layer.pool].place(choices, arithmetic_.batch_invariant ? nullptr : &costs,
                                                  {places, choices.ids.size()});
  if (!decision.fills.empty() && decision.host.bytes == 0) costs.note_idle_host();
  const std::lock_guard lock(counts_mutex_);
  counts_ += decision.counts;
  return decision;
}

void ExpertCache::compute(const Layer& layer, int tokens, const HostWork& work, Costs& costs) {
  HostRows rows = exchange_.host;
  rows.tokens = tokens;
  rows.sum_type = sum_type(tokens);
  const Stopwatch watch;
  host_.compute(*layer.file, rows);
  costs.note_on_host(work, watch.seconds());
}

void ExpertCache::answer(Relay::Signal question) {
  const Relay& relay = exchange_.relay;
  const Layer& layer = layers_.at(question.first);
  const int tokens = question.second;
  const Decision decision = decide(layer, note_choices(layer, tokens), short_costs_, relay.places);
  std::vector<Copy> copies = copies_of(layer, decision.fills);
  if (!copies.empty()) {
    const Stopwatch watch;
    link_.make_reachable(copies);
    short_costs_.note_sending(std::ssize(decision.fills) * layer.expert_bytes, watch.seconds());
    std::ranges::copy(copies, relay.copies);
  }
  const bool computes = decision.host.bytes != 0;
  RelayThread::signal(relay.signals->placed, {question.ticket, static_cast<uint16_t>(copies.size()),
                                              static_cast<uint16_t>(computes)});
  if (!computes) return rouse_host();
  compute(layer, tokens, decision.host, short_costs_);
  RelayThread::signal(relay.signals->computed, {question.ticket});
}

// Threads that had gone to sleep would seem too slow to be given work again.
void ExpertCache::rouse_host() {
  if (!arithmetic_.batch_invariant || !link_.is_pinned()) host_.rouse();
}

void ExpertCache::begin_step() {
  rouse_host();
  // The last one may have ended early.
  if (std::exchange(is_copying_ahead_, false)) device_.queue_wait(execution_.stream, link_.stream());
  wake();
}

void ExpertCache::wake() {
  if (relay_thread_) relay_thread_->wake();
}

void ExpertCache::check() {
  if (!relay_thread_ || !relay_thread_->has_failed()) return;
  RelayThread& thread = *relay_thread_;
  device_.synchronize(execution_.stream);
  const Relay::Notes notes{};
  device_.upload(exchange_.relay.notes, &notes, sizeof(notes), execution_.stream);
  const std::lock_guard lock(mutex_);
  forget_experts();
  std::rethrow_exception(thread.restart());
}

// Copies that are still under way must not land in a slot after its next expert.
void ExpertCache::forget_experts() {
  for (CachePolicy& policy : policies_) policy.clear();
  pace_ = {};
  device_.synchronize(link_.stream());
}

void ExpertCache::run(const MoeLayer& layer) {
  rouse_host();
  const Event has_input = route(layer);
  const Stopwatch since_routing;
  check();
  const std::lock_guard lock(mutex_);
  try {
    const Layer& own = layers_.at(layer.index);
    const auto tokens = static_cast<int>(layer.x.shape[0]);
    const Choices choices = note_choices(own, tokens);
    Costs& costs = tokens > CachePolicy::most_short_tokens ? prompt_costs_ : short_costs_;
    Decision decision;
    // Without the CPU, a step that needs more experts than fit is cut by its tokens.
    for (int first = 0, count = tokens; first < tokens; first += count) {
      if (arithmetic_.batch_invariant)
        count = policies_[own.pool].tokens_that_fit(choices.of_tokens(first, tokens - first));
      decision = queue_experts(layer, choices.of_tokens(first, count), first, costs);
    }
    if (tokens > CachePolicy::most_short_tokens) queue_next_layer(layer, decision, since_routing);
    if (decision.host.bytes != 0) {
      has_input();
      compute(own, tokens, decision.host, costs);
      queue_sums(layer.out);
    }
  } catch (...) {
    forget_experts();
    throw;
  }
}

// Waits for the ids. The event tells when the host has all else that it needs to compute.
Event ExpertCache::route(const MoeLayer& layer) {
  MoeLayer routing = layer;
  routing.chosen_ids = choices_at(exchange_.ids, layer);
  routing.chosen_weights = choices_at(exchange_.weights, layer);
  routing.cached = {.places = choices_at(exchange_.places, layer), .only_routes = true};
  device_.run(routing, execution_);
  const HostRows& host = exchange_.host;
  const auto bytes = static_cast<size_t>(routing.chosen_ids.bytes());
  const std::array all{Copy{host.ids, exchange_.ids, bytes}, Copy{host.weights, exchange_.weights, bytes},
                       Copy{host.x, layer.x.data, static_cast<size_t>(layer.x.bytes())}};
  const auto download = [&](std::span<const Copy> copies) {
    device_.queue_copies(Direction::download, copies, execution_.stream);
    return device_.mark(execution_.stream);
  };
  // The copies of a prompt's experts need not wait for its rows.
  const bool is_apart = arithmetic_.batch_invariant || layer.x.shape[0] > CachePolicy::most_short_tokens;
  const Event has_ids = download(std::span(all).first(is_apart ? 1 : all.size()));
  Event has_input = is_apart && !arithmetic_.batch_invariant ? download(std::span(all).subspan(1)) : has_ids;
  has_ids();
  return has_input;
}

Decision ExpertCache::queue_experts(const MoeLayer& layer, const Choices& choices, int first_token,
                                    Costs& costs) {
  const Layer& own = layers_.at(layer.index);
  const int64_t first_choice = int64_t{first_token} * choices.top_k;
  Decision decision = decide(own, choices, costs, exchange_.host.places + first_choice);
  const Copy places{exchange_.places + first_choice, exchange_.host.places + first_choice,
                    choices.ids.size_bytes()};
  device_.queue_copies(Direction::upload, {&places, 1}, execution_.stream);
  if (std::vector<Copy> copies = copies_of(own, decision.fills); !copies.empty()) {
    // The earlier tokens may still need these slots.
    if (first_token != 0) device_.queue_wait(link_.stream(), execution_.stream);
    const Stopwatch watch;
    link_.queue(copies, true);
    costs.note_sending(std::ssize(decision.fills) * own.expert_bytes, watch.seconds());
  }
  device_.queue_wait(execution_.stream, link_.stream());
  is_copying_ahead_ = false;
  MoeLayer some = layer;
  some.x = layer.x.slice(0, first_token, choices.tokens());
  some.out = layer.out.slice(0, first_token, choices.tokens());
  some.cached = {.places = choices_at(exchange_.places + first_choice, some)};
  device_.run(some, execution_);
  return decision;
}

// The link is free from the end of a layer's copies to the next routing, and about as long in each layer.
void ExpertCache::queue_next_layer(const MoeLayer& layer, const Decision& decision,
                                   const Stopwatch& since_routing) {
  const Layer& own = layers_.at(layer.index);
  const int64_t bytes = std::ssize(decision.fills) * own.expert_bytes + decision.host.row_bytes;
  const Pace last = std::exchange(pace_, {layer.next_index, since_routing, prompt_costs_.on_link(bytes)});
  if (!link_.is_pinned() || link_.stream() == nullptr || !holds(layer.next_index) ||
      last.next_layer != layer.index)
    return;
  const Layer& next = layers_.at(layer.next_index);
  const double free_seconds = last.since_routing.seconds() - since_routing.seconds() - last.link_seconds;
  const double count = share_used_ahead * free_seconds * rate_ahead_ / static_cast<double>(next.expert_bytes);
  const auto experts = static_cast<int>(next.file->weights.experts.count());
  const std::vector<Fill> fills =
      policies_[next.pool].place_ahead(next.index, experts, next.pool == own.pool ? own.index : -1,
                                       static_cast<size_t>(std::clamp<double>(count, 0, experts)));
  std::vector<Copy> copies = copies_of(next, fills);
  is_copying_ahead_ = true;
  link_.queue(copies, false);
}

void ExpertCache::queue_sums(const Tensor& out) {
  Tensor sums = Tensor::dense(exchange_.host.sums, sum_type(out.shape[0]), {out.shape[0], out.columns()});
  // Where it can, the GPU reads them itself, since a copy would wait behind the next layer's experts.
  if (!device_.info().relays) {
    const Copy copy{exchange_.sums, std::exchange(sums.data, exchange_.sums),
                    static_cast<size_t>(sums.bytes())};
    device_.queue_copies(Direction::upload, {&copy, 1}, execution_.stream);
  }
  device_.run(ResidualNorm{.x = out, .y = sums}, execution_);
}

}  // namespace gatefuse::weights
