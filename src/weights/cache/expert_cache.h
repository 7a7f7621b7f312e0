// One GPU's cache of experts. Hits run there, while the misses are copied in or computed by the CPU.
#pragma once

#include "weights/cache/exchange.h"
#include "weights/cache/link.h"
#include "weights/cache/policy.h"
#include "weights/cache/relay_thread.h"
#include "weights/cache/stopwatch.h"

namespace gatefuse::weights {

struct CacheSettings {
  int tokens = 0;  // the most in a step
  Arithmetic arithmetic;
  bool may_pin = true;
};

class ExpertCache {
 public:
  // `file` has the host's views and `placed` the pools'. The first must outlive it.
  ExpertCache(const Catalog& file, const Catalog& placed, const CacheLayout& layout, Device& device,
              const Execution& execution, HostExperts& host, const CacheSettings& settings);

  bool holds(int layer) const { return layers_.contains(layer); }
  bool is_pinned() const { return link_.is_pinned(); }
  RelayAccess relay_access() const;
  CacheCounts counts() const;

  // For a layer without the relay. It waits for the routing, and queues the rest.
  void run(const MoeLayer& layer);
  void begin_step();
  void wake();  // layers with the relay may come soon
  // Call it before the results of such layers are used. If it throws, all steps that were queued are spoiled.
  void check();

 private:
  // A tensor of a layer's experts.
  struct Part {
    Tensor file;
    Tensor bank;
    size_t bytes;  // of one expert
  };
  struct Layer {
    const MoeBlock* file;
    size_t pool;
    int index;  // within the pool
    std::vector<Part> parts;
    int64_t expert_bytes;
  };
  // A layer whose routing is queued.
  struct Routed {
    Probe has_ids;
    Event await_ids;
  };
  // The layer of a step that comes next, for which experts may be copied ahead.
  struct Ahead {
    int layer = -1;
    const Layer* before = nullptr;  // whose slots are in use
    int64_t bytes = 0;              // copied so far
  };

  static std::map<int, Layer> layers_of(const Catalog& file, const Catalog& placed,
                                        const CacheLayout& layout);
  static std::vector<Copy> copies_of(const Layer& layer, std::span<const Fill> fills);
  static size_t staged_bytes(const Layer& layer);
  Link open_link(bool may_pin) const;
  double measure_link();
  int count_relay_tokens() const;

  void rouse_host();
  Type sum_type(int64_t tokens) const;
  Choices note_choices(const Layer& layer, int tokens);
  Decision decide(const Layer& layer, const Choices& choices, Costs& costs, int32_t* places);
  void compute(const Layer& layer, int tokens, const HostWork& work, Costs& costs,
               const Stopwatch& since_start);
  void answer(Relay::Signal question);

  Routed route(const MoeLayer& layer);
  void await_routing(const Routed& routed, bool is_prompt, Costs& costs);
  void queue_inputs(const MoeLayer& layer);
  Decision queue_experts(const MoeLayer& layer, const Choices& choices, int first_token, Costs& costs);
  bool copy_ahead(int64_t bytes, Costs& costs);
  void queue_wait_for_copies();
  void queue_sums(const Tensor& out);
  void forget_experts();

  Device& device_;
  Execution execution_;
  HostExperts& host_;
  Arithmetic arithmetic_;
  std::map<int, Layer> layers_;
  Handle device_memory_;
  Handle staging_memory_;
  Exchange exchange_;
  Link link_;

  // The relay's thread and the caller's take turns by the order of the layers. This makes that known to C++.
  mutable std::mutex mutex_;
  std::vector<CachePolicy> policies_;
  Costs short_costs_;
  Costs prompt_costs_;
  int64_t relayed_bytes_ = 0;   // of the copies in the relay's last answer
  Event await_inputs_ = [] {};  // of the CPU
  Ahead ahead_;
  int64_t idle_link_bytes_ = 0;  // what the link could carry between the last two layers of a prompt
  bool has_new_copies_ = false;  // for which the step's stream has yet to wait
  mutable std::mutex counts_mutex_;
  CacheCounts counts_;

  int relay_tokens_ = 0;
  std::optional<RelayThread> relay_thread_;
};

}  // namespace gatefuse::weights
