// Pairs the fields of each C struct with those of its operator. The one list serves both directions.
#include "capi/operators.h"

#include <limits>

#include "base/file_watch.h"
#include "capi/boundary.h"
#include "capi/device.h"
#include "capi/tensor.h"

namespace gatefuse::capi {
namespace {

// From C. A zero keeps the operator's own default.
struct Import {
  const char* operation;
  Sources& sources;

  void operator()(const gf_tensor& given, Tensor& own, const char* name) const {
    own = from_c(given, operation, name);
    sources.add(own.data);
  }
  template <class Given, class Own>
  void operator()(const Given& given, Own& own, const char* /*name*/) const {
    if (given != 0) own = static_cast<Own>(given);
  }
  static void negated(int32_t given, bool& own) { own = given == 0; }
  void reserved(int32_t given) const {
    if (given != 0) fail(Status::unsupported, operation, ": reserved: expected 0, got ", given);
  }
};

// To C. A field that is added later must stay zero at its default, or older callers cannot load any layer.
struct Export {
  void operator()(gf_tensor& given, const Tensor& own, const char* /*name*/) const { given = to_c(own); }
  // A true zero must not read as the default.
  void operator()(float& given, float own, const char* /*name*/) const {
    given = own != 0 ? own : std::numeric_limits<float>::min();
  }
  template <class Own>
  void operator()(int32_t& given, const Own& own, const char* /*name*/) const {
    given = static_cast<int32_t>(own);
  }
  static void negated(int32_t& given, bool own) { given = own ? 0 : 1; }
};

#define PAIR_WITH(field, own_field) copy(call.field, own_field, #field)
#define PAIR(field) PAIR_WITH(field, own.field)

void pair(auto& copy, auto& call, Arithmetic& own) {
  PAIR(precision);
  PAIR(batch_invariant);
}

void pair(auto& copy, auto& call, Routing& own) {
  PAIR(top_k);
  PAIR(score);
  PAIR(scale);
  PAIR(groups);
  PAIR(top_groups);
  PAIR_WITH(selection_bias, own.bias);
  copy.negated(call.unnormalized, own.normalize);
}

void pair(auto& copy, auto& call, Activation& own) {
  PAIR_WITH(activation, own.kind);
  PAIR(gate_cap);
  PAIR(up_cap);
  PAIR(limit);
  PAIR(alpha);
}

void pair(auto& copy, auto& call, GateUp& own) {
  PAIR(gate);
  PAIR(up);
  PAIR(gate_bias);
  PAIR(up_bias);
  pair(copy, call, own.activation);
}

void pair(auto& copy, auto& call, Experts& own) {
  PAIR(down);
  PAIR(down_bias);
  PAIR(first_expert);
  pair(copy, call, own.gate_up);
}

void pair(auto& copy, auto& call, MoeWeights& own) {
  PAIR(router);
  PAIR(router_bias);
  PAIR_WITH(shared_gate, own.shared.gate);
  PAIR_WITH(shared_up, own.shared.up);
  PAIR_WITH(shared_down, own.shared.down);
  PAIR_WITH(shared_router, own.shared.router);
  pair(copy, call, own.routing);
  pair(copy, call, own.experts);
}

void pair(auto& copy, gf_dequantize& call, Dequantize& own) {
  PAIR(weight);
  PAIR(out);
}

void pair(auto& copy, gf_gather_rows& call, GatherRows& own) {
  PAIR(weight);
  PAIR(ids);
  PAIR(out);
}

void pair(auto& copy, gf_linear& call, Linear& own) {
  PAIR(x);
  PAIR(weight);
  PAIR(bias);
  PAIR(out);
  pair(copy, call, own.arithmetic);
}

void pair(auto& copy, gf_route& call, Route& own) {
  PAIR(logits);
  PAIR(ids);
  PAIR(weights);
  pair(copy, call, own.routing);
}

void pair(auto& copy, gf_expert_matmul& call, ExpertMatmul& own) {
  PAIR(x);
  PAIR(weight);
  PAIR(ids);
  PAIR(bias);
  PAIR(out);
  pair(copy, call, own.arithmetic);
}

void pair(auto& copy, gf_expert_gate_up& call, ExpertGateUp& own) {
  PAIR(x);
  PAIR(ids);
  PAIR(out);
  pair(copy, call, own.gate_up);
  pair(copy, call, own.arithmetic);
  copy.reserved(call.reserved);
}

void pair(auto& copy, gf_combine& call, Combine& own) {
  PAIR(slots);
  PAIR(weights);
  PAIR(shared);
  PAIR(shared_gate);
  PAIR(out);
}

void pair(auto& copy, gf_moe_experts& call, MoeExperts& own) {
  PAIR(x);
  PAIR(ids);
  PAIR(weights);
  PAIR(out);
  pair(copy, call, own.experts);
  pair(copy, call, own.arithmetic);
}

void pair(auto& copy, gf_moe_layer& call, MoeLayer& own) {
  PAIR(x);
  PAIR(out);
  PAIR(norm_weight);
  PAIR(eps);
  PAIR(residual_scale);
  PAIR(chosen_ids);
  PAIR(chosen_weights);
  pair(copy, call, own.weights);
  pair(copy, call, own.arithmetic);
}

void pair(auto& copy, gf_residual_norm& call, ResidualNorm& own) {
  PAIR(x);
  PAIR(y);
  PAIR(out);
  PAIR(weight);
  PAIR(eps);
  PAIR(out_scale);
  PAIR(rows);
  PAIR(gate);
  PAIR(scale);
  PAIR(shift);
  PAIR(bias);
  PAIR(layer_scale);
}

// A last axis with gaps becomes the middle one of three.
gf_tensor with_pair_stride(gf_tensor table) {
  if (table.rank != 2 || table.strides[1] == 0 || table.strides[1] == sizeof(float)) return table;
  table.rank = 3;
  table.shape[2] = 1;
  table.strides[2] = 0;
  return table;
}

void pair(auto& copy, gf_qk_norm_rope& call, QkNormRope& own) {
  PAIR(q);
  PAIR(k);
  PAIR(positions);
  PAIR(interleaved);
  PAIR(q_weight);
  PAIR(k_weight);
  PAIR(eps);
  PAIR(q_scale);
  PAIR(v);
  PAIR(q_bias);
  PAIR(k_bias);
  PAIR(v_bias);
  PAIR(bias_scale);
  copy(with_pair_stride(call.cos), own.cos, "cos");
  copy(with_pair_stride(call.sin), own.sin, "sin");
  copy.negated(call.skip_norm, own.norm);
  copy.reserved(call.reserved);
}

void pair(auto& copy, gf_gated_activation& call, GatedActivation& own) {
  PAIR(gate);
  PAIR(up);
  PAIR(out);
  PAIR(gate_bias);
  PAIR(up_bias);
  PAIR(out_scale);
  pair(copy, call, own.activation);
}

void pair(auto& copy, gf_split_qkv& call, SplitQkv& own) {
  PAIR(qkv);
  PAIR(q);
  PAIR(k);
  PAIR(v);
}

void pair(auto& copy, gf_kv_append& call, KvAppend& own) {
  PAIR(k_cache);
  PAIR(v_cache);
  PAIR(k);
  PAIR(v);
  PAIR(slots);
  PAIR(positions);
}

void pair(auto& copy, auto& call, AttentionOptions& own) {
  PAIR(scale);
  PAIR(batch_invariant);
}

void pair(auto& copy, gf_attention& call, Attention& own) {
  PAIR(q);
  PAIR(k);
  PAIR(v);
  PAIR(out);
  PAIR(causal);
  PAIR(out_scale);
  pair(copy, call, own.options);
}

void pair(auto& copy, gf_cached_attention& call, CachedAttention& own) {
  PAIR(q);
  PAIR(k_cache);
  PAIR(v_cache);
  PAIR(query_starts);
  PAIR(key_lengths);
  PAIR(slots);
  PAIR(out);
  PAIR(window);
  PAIR(sinks);
  pair(copy, call, own.options);
}

void pair(auto& copy, auto& call, Sequences& own) {
  PAIR(starts);
  PAIR(slots);
  PAIR(lengths);
}

void pair(auto& copy, gf_causal_conv& call, CausalConv& own) {
  PAIR(x);
  PAIR(weight);
  PAIR(state);
  PAIR(out);
  PAIR(silu);
  pair(copy, call, own.sequences);
  copy.reserved(call.reserved);
}

void pair(auto& copy, gf_gated_delta& call, GatedDelta& own) {
  PAIR(q);
  PAIR(k);
  PAIR(v);
  PAIR(decay);
  PAIR(strength);
  PAIR(decay_bias);
  PAIR(decay_scale);
  PAIR(state);
  PAIR(out);
  PAIR(tiled_heads);
  PAIR(eps);
  pair(copy, call, own.sequences);
}

template <class Call, class Own>
Operation import_as(const gf_operator& given, Sources& sources) {
  auto call = read_sized<Call>(&given, given.size, Own::name);
  const Import copy{Own::name, sources};
  Own own;
  pair(copy, call, own);
  return own;
}

Operation import_call(const gf_operator* call, Sources& sources) {
  const gf_operator& given = required(call, "call");
  switch (given.kind) {
    case GF_OP_DEQUANTIZE:
      return import_as<gf_dequantize, Dequantize>(given, sources);
    case GF_OP_GATHER_ROWS:
      return import_as<gf_gather_rows, GatherRows>(given, sources);
    case GF_OP_LINEAR:
      return import_as<gf_linear, Linear>(given, sources);
    case GF_OP_ROUTE:
      return import_as<gf_route, Route>(given, sources);
    case GF_OP_EXPERT_MATMUL:
      return import_as<gf_expert_matmul, ExpertMatmul>(given, sources);
    case GF_OP_EXPERT_GATE_UP:
      return import_as<gf_expert_gate_up, ExpertGateUp>(given, sources);
    case GF_OP_COMBINE:
      return import_as<gf_combine, Combine>(given, sources);
    case GF_OP_MOE_EXPERTS:
      return import_as<gf_moe_experts, MoeExperts>(given, sources);
    case GF_OP_MOE_LAYER:
      return import_as<gf_moe_layer, MoeLayer>(given, sources);
    case GF_OP_RESIDUAL_NORM:
      return import_as<gf_residual_norm, ResidualNorm>(given, sources);
    case GF_OP_QK_NORM_ROPE:
      return import_as<gf_qk_norm_rope, QkNormRope>(given, sources);
    case GF_OP_GATED_ACTIVATION:
      return import_as<gf_gated_activation, GatedActivation>(given, sources);
    case GF_OP_SPLIT_QKV:
      return import_as<gf_split_qkv, SplitQkv>(given, sources);
    case GF_OP_KV_APPEND:
      return import_as<gf_kv_append, KvAppend>(given, sources);
    case GF_OP_ATTENTION:
      return import_as<gf_attention, Attention>(given, sources);
    case GF_OP_CACHED_ATTENTION:
      return import_as<gf_cached_attention, CachedAttention>(given, sources);
    case GF_OP_CAUSAL_CONV:
      return import_as<gf_causal_conv, CausalConv>(given, sources);
    case GF_OP_GATED_DELTA:
      return import_as<gf_gated_delta, GatedDelta>(given, sources);
    default:
      if (given.kind > 0)
        fail(Status::unsupported, "call: gatefuse ", gf_version(), " has no operator of kind ", given.kind);
      fail(Status::invalid_argument, "call: expected a kind, as the initializer macro sets it, got ",
           given.kind);
  }
}

Execution import_execution(const gf_execution* execution) {
  const auto given =
      read_options(execution, offsetof(gf_execution, workspace_bytes) + sizeof(size_t), "execution");
  return {given.stream, given.workspace, given.workspace_bytes};
}

}  // namespace

gf_moe_layer to_c(const MoeLayer& layer) {
  gf_moe_layer call = GF_MOE_LAYER_INIT;
  MoeLayer own = layer;
  const Export copy;
  pair(copy, call, own);
  return call;
}

}  // namespace gatefuse::capi

using namespace gatefuse;
using namespace gatefuse::capi;

gf_status gf_query(const gf_device* device, const gf_operator* call, gf_plan* plan) {
  return guard([&] {
    Sources unread;
    const Plan own = required(device, "device").device->plan(import_call(call, unread));
    if (plan != nullptr) write_sized(plan, {plan->size, own.workspace_bytes, own.kernel}, plan->size, "plan");
  });
}

gf_status gf_run(gf_device* device, const gf_operator* call, const gf_execution* execution) {
  return guard([&] {
    Sources sources;
    required(device, "device").device->run(import_call(call, sources), import_execution(execution));
    sources.check();
  });
}

struct gf_recording {
  std::shared_ptr<Device> device;  // released last
  Replay replay;
  std::vector<Sources> sources;  // of each call
};

gf_status gf_record(gf_device* device, const gf_operator* const* calls, size_t count,
                    const gf_execution* execution, gf_recording** recording) {
  return guard([&] {
    required(recording, "recording") = nullptr;
    const std::shared_ptr<Device>& owner = required(device, "device").device;
    if (count != 0) required(calls, "calls");
    std::vector<Operation> operations;
    operations.reserve(count);
    std::vector<Sources> sources(count);
    for (size_t i = 0; i < count; ++i) operations.push_back(import_call(calls[i], sources[i]));
    *recording =
        new gf_recording{owner, owner->record(operations, import_execution(execution)), std::move(sources)};
  });
}

gf_status gf_replay(gf_recording* recording) {
  return guard([&] {
    required(recording, "recording").replay();
    for (const Sources& sources : recording->sources) sources.check();
  });
}

void gf_recording_close(gf_recording* recording) { delete recording; }
