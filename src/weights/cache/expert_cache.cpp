#include "weights/cache/expert_cache.h"

#include <cmath>
#include <utility>

namespace gatefuse::weights {
namespace {

constexpr size_t measured_bytes = size_t{32} << 20;
// Of what the link carried between two layers. What is copied past that time may be of no use, and delays the
// rest.
constexpr double share_sent_unseen = 0.75;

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
      device_memory_(device.allocate(Exchange(file, layout, settings.tokens, device.info()).device_bytes)),
      staging_memory_(
          device.allocate_staging(Exchange(file, layout, settings.tokens, device.info()).staging_bytes)),
      exchange_(file, layout, settings.tokens, device.info(), device_memory_.get(), staging_memory_.get()),
      link_(open_link(settings.may_pin)),
      short_costs_(measure_link()),
      prompt_costs_(short_costs_) {
  for (const PoolLayout& pool : layout.pools) {
    int64_t experts = 0;
    for (const size_t layer : pool.layers)
      experts = std::max(experts, file.feed_forwards[layer].weights.experts.count());
    policies_.emplace_back(static_cast<int>(pool.layers.size()), static_cast<int>(experts), pool.slots);
  }
  if (!device.info().relays) return;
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

// A first estimate. It takes real experts, since copies of their size are slower than one long one. The slots
// still count as empty.
double ExpertCache::measure_link() {
  const Layer& layer = layers_.begin()->second;
  const auto wanted = static_cast<int64_t>(std::max<size_t>(measured_bytes / staged_bytes(layer), 1));
  const int64_t count =
      std::min({wanted, layer.parts.front().file.shape[0], layer.parts.front().bank.shape[0]});
  std::vector<Fill> fills(count);
  for (int expert = 0; expert < count; ++expert) fills[expert] = {expert, expert};
  return link_.measure(copies_of(layer, fills));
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
  if (decision.fills.empty() && decision.host.bytes != 0) costs.note_idle_link();
  const std::lock_guard lock(counts_mutex_);
  counts_ += decision.counts;
  return decision;
}

void ExpertCache::compute(const Layer& layer, int tokens, const HostWork& work, Costs& costs,
                          const Stopwatch& since_start) {
  HostRows rows = exchange_.host;
  rows.tokens = tokens;
  rows.sum_type = sum_type(tokens);
  host_.compute(*layer.file, rows);
  costs.note_on_host(work, since_start.seconds());
}

void ExpertCache::answer(Relay::Signal question) {
  const Relay& relay = exchange_.relay;
  const Layer& layer = layers_.at(question.first);
  const int tokens = question.second;
  const uint64_t fetch_nanoseconds = RelayThread::read(relay.signals->fetch_nanoseconds);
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
  const int64_t fetched_bytes =
      std::exchange(relayed_bytes_, std::ssize(decision.fills) * layer.expert_bytes);
  if (fetched_bytes != 0 && fetch_nanoseconds != 0)
    short_costs_.note_on_link(fetched_bytes, 1e-9 * static_cast<double>(fetch_nanoseconds));
  if (!computes) return rouse_host();
  compute(layer, tokens, decision.host, short_costs_, {});
  RelayThread::signal(relay.signals->computed, {question.ticket});
}

// Threads that had gone to sleep would seem too slow to be given work again.
void ExpertCache::rouse_host() {
  if (!arithmetic_.batch_invariant || !link_.is_pinned()) host_.rouse();
}

void ExpertCache::begin_step() {
  rouse_host();
  // The last one may have ended early.
  ahead_ = {};
  queue_wait_for_copies();
  wake();
}

void ExpertCache::queue_wait_for_copies() {
  if (has_new_copies_) device_.queue_wait(execution_.stream, link_.stream());
  has_new_copies_ = false;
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
  ahead_ = {};
  relayed_bytes_ = 0;
  link_.finish();
}

void ExpertCache::run(const MoeLayer& layer) {
  rouse_host();
  const auto tokens = static_cast<int>(layer.x.shape[0]);
  const bool is_prompt = tokens > CachePolicy::most_short_tokens;
  const Routed routed = route(layer);
  // Before a step's first layer, the relay may still be serving the step before.
  if (ahead_.layer != layer.index) {
    ahead_ = {};
    routed.await_ids();
    check();
  }
  const std::lock_guard lock(mutex_);
  try {
    Costs& costs = is_prompt ? prompt_costs_ : short_costs_;
    await_routing(routed, is_prompt, costs);
    const Layer& own = layers_.at(layer.index);
    const Choices choices = note_choices(own, tokens);
    Decision decision;
    // Without the CPU, a step that needs more experts than fit is cut by its tokens.
    for (int first = 0, count = tokens; first < tokens; first += count) {
      if (arithmetic_.batch_invariant)
        count = policies_[own.pool].tokens_that_fit(choices.of_tokens(first, tokens - first));
      decision = queue_experts(layer, choices.of_tokens(first, count), first, costs);
    }
    const Stopwatch since_queueing;
    ahead_ = holds(layer.next_index) ? Ahead{layer.next_index, &own} : Ahead{};
    // The host cannot watch the link while it computes. If it must stage the experts, it cannot feed it
    // either.
    if (is_prompt && link_.is_pinned())
      copy_ahead(std::llround(share_sent_unseen * static_cast<double>(idle_link_bytes_)), costs);
    if (decision.host.bytes != 0) {
      await_inputs_();
      compute(own, tokens, decision.host, costs, since_queueing);
      queue_sums(layer.out);
    }
  } catch (...) {
    forget_experts();
    throw;
  }
}

ExpertCache::Routed ExpertCache::route(const MoeLayer& layer) {
  MoeLayer routing = layer;
  routing.chosen_ids = choices_at(exchange_.ids, layer);
  routing.chosen_weights = choices_at(exchange_.weights, layer);
  routing.cached = {.places = choices_at(exchange_.places, layer), .only_routes = true};
  device_.run(routing, execution_);
  const Copy ids{exchange_.host.ids, exchange_.ids, static_cast<size_t>(routing.chosen_ids.bytes())};
  device_.queue_copies(Direction::download, {&ids, 1}, execution_.stream);
  // A prompt's rows take long, and so wait until the CPU is known to need them.
  if (!arithmetic_.batch_invariant && layer.x.shape[0] <= CachePolicy::most_short_tokens) queue_inputs(layer);
  return {probe_of(device_, execution_.stream), device_.mark(execution_.stream)};
}

// All else that the host needs to compute.
void ExpertCache::queue_inputs(const MoeLayer& layer) {
  const std::array copies{Copy{exchange_.host.weights, exchange_.weights,
                               static_cast<size_t>(choices_at(exchange_.weights, layer).bytes())},
                          Copy{exchange_.host.x, layer.x.data, static_cast<size_t>(layer.x.bytes())}};
  device_.queue_copies(Direction::download, copies, execution_.stream);
  await_inputs_ = device_.mark(execution_.stream);
}

// Meanwhile it times the link, and in a prompt keeps it busy with the experts that the layer will likely
// need.
void ExpertCache::await_routing(const Routed& routed, bool is_prompt, Costs& costs) {
  for (bool has_more = is_prompt; !routed.has_ids();) {
    link_.poll(costs);
    if (has_more && link_.batches_under_way() < 2) {
      has_more = copy_ahead(Link::batch_bytes, costs);
    } else if (link_.batches_under_way() == 0) {
      routed.await_ids();
    } else {
      std::this_thread::yield();
    }
  }
  link_.poll(costs);
  if (ahead_.before != nullptr && is_prompt)
    idle_link_bytes_ = std::max<int64_t>(ahead_.bytes - link_.bytes_under_way(), 0);
}

// Gives whether there was any to copy, and room for it.
bool ExpertCache::copy_ahead(int64_t bytes, Costs& costs) {
  if (ahead_.before == nullptr || link_.stream() == nullptr) return false;
  const Layer& next = layers_.at(ahead_.layer);
  const std::vector<Fill> fills =
      policies_[next.pool].place_ahead(next.index, static_cast<int>(next.file->weights.experts.count()),
                                       next.pool == ahead_.before->pool ? ahead_.before->index : -1,
                                       std::max<int64_t>(bytes / next.expert_bytes, 1));
  std::vector<Copy> copies = copies_of(next, fills);
  ahead_.bytes += std::ssize(fills) * next.expert_bytes;
  has_new_copies_ = true;
  link_.queue(copies, false, costs);
  return !fills.empty();
}

Decision ExpertCache::queue_experts(const MoeLayer& layer, const Choices& choices, int first_token,
                                    Costs& costs) {
  const Layer& own = layers_.at(layer.index);
  const int64_t first_choice = int64_t{first_token} * choices.top_k;
  costs.note_backlog(link_.bytes_under_way());
  Decision decision = decide(own, choices, costs, exchange_.host.places + first_choice);
  costs.note_backlog(0);
  const bool is_prompt = layer.x.shape[0] > CachePolicy::most_short_tokens;
  if (decision.host.bytes != 0 && is_prompt) queue_inputs(layer);
  const Copy places{exchange_.places + first_choice, exchange_.host.places + first_choice,
                    choices.ids.size_bytes()};
  // From another stream, they might get their turn on the copy engine only after the next layer's experts.
  has_new_copies_ = has_new_copies_ || is_prompt;
  device_.queue_copies(Direction::upload, {&places, 1},
                       is_prompt && link_.stream() != nullptr ? link_.stream() : execution_.stream);
  if (std::vector<Copy> copies = copies_of(own, decision.fills); !copies.empty()) {
    // The earlier tokens may still need these slots.
    if (first_token != 0) device_.queue_wait(link_.stream(), execution_.stream);
    const Stopwatch watch;
    has_new_copies_ = true;
    link_.queue(copies, true, costs);
    costs.note_sending(std::ssize(decision.fills) * own.expert_bytes, watch.seconds());
  }
  queue_wait_for_copies();
  MoeLayer some = layer;
  some.x = layer.x.slice(0, first_token, choices.tokens());
  some.out = layer.out.slice(0, first_token, choices.tokens());
  some.cached = {.places = choices_at(exchange_.places + first_choice, some)};
  device_.run(some, execution_);
  return decision;
}

void ExpertCache::queue_sums(const Tensor& out) {
  Tensor sums = Tensor::dense(exchange_.host.sums, sum_type(out.shape[0]), {out.shape[0], out.columns()});
  // Where it can, the GPU reads them itself, since a copy would wait behind the next layer's experts.
  if (exchange_.sums != nullptr) {
    const Copy copy{exchange_.sums, std::exchange(sums.data, exchange_.sums),
                    static_cast<size_t>(sums.bytes())};
    device_.queue_copies(Direction::upload, {&copy, 1}, execution_.stream);
  }
  device_.run(ResidualNorm{.x = out, .y = sums}, execution_);
}

}  // namespace gatefuse::weights
