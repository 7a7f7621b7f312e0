// Runs the C structs of the operators, whose fields are paired with ours by the operators' own lists.
#include "capi/operators.h"

#include <limits>
#include <type_traits>

#include "base/file_watch.h"
#include "capi/boundary.h"
#include "capi/device.h"
#include "capi/tensor.h"

namespace gatefuse::capi {
namespace {

static_assert(GF_SAMPLE_UNUSABLE_LOGITS == unusable_logits && GF_SAMPLE_NOTHING_ALLOWED == nothing_allowed);

// Calls pair(field, C's member, our member). It does not compile if the C struct lacks a field.
template <class Call, class Own, class Pair>
constexpr void pair_fields(Call& call, Own& own, const Pair& pair) {
  const auto visit = [&]<class Member>(const Field& field, Member& member, auto in_c) {
    if constexpr (std::is_same_v<Member, Activation>) {
      pair_fields(call, member, pair);
    } else {
      pair(field, in_c(call), member);
    }
  };
  own.fields(visit);
}

template <class Call>
concept HasReserved = requires(Call call) {
  call.reserved;
};

template <class Call, class Own>
consteval size_t listed_bytes() {
  Call call{};
  Own own;
  size_t bytes = sizeof(call.op) + (HasReserved<Call> ? sizeof(int32_t) : 0);
  pair_fields(call, own,
              [&](const Field& /*field*/, auto& given, auto& /*member*/) { bytes += sizeof(given); });
  return bytes;
}

// A last axis with gaps becomes the middle one of three.
gf_tensor with_pair_stride(gf_tensor table) {
  if (table.rank != 2 || table.strides[1] == 0 || table.strides[1] == sizeof(float)) return table;
  table.rank = 3;
  table.shape[2] = 1;
  table.strides[2] = 0;
  return table;
}

// From C. A zero keeps the operator's own default.
struct Import {
  const char* operation;
  Sources& sources;

  void operator()(const Field& field, const gf_tensor& given, Tensor& own) const {
    own = from_c(field.has(Field::any_stride) ? with_pair_stride(given) : given, operation, field.name);
    sources.add(own.data);
  }
  void operator()(const Field& field, const int32_t& given, bool& own) const {
    own = (given != 0) != field.has(Field::negated_in_c);
  }
  template <class Given, class Own>
  void operator()(const Field& /*field*/, const Given& given, Own& own) const {
    if (given != 0) own = static_cast<Own>(given);
  }
};

// To C. A field that is added later must stay zero at its default, or older callers cannot load any layer.
struct Export {
  void operator()(const Field& /*field*/, gf_tensor& given, const Tensor& own) const { given = to_c(own); }
  // A true zero must not read as the default.
  void operator()(const Field& /*field*/, float& given, float own) const {
    given = own != 0 ? own : std::numeric_limits<float>::min();
  }
  void operator()(const Field& field, int32_t& given, const bool& own) const {
    given = own != field.has(Field::negated_in_c) ? 1 : 0;
  }
  template <class Own>
  void operator()(const Field& /*field*/, int32_t& given, const Own& own) const {
    given = static_cast<int32_t>(own);
  }
};

template <class Call, class Own>
Operation import_as(const gf_operator& given, Sources& sources) {
  static_assert(listed_bytes<Call, Own>() == sizeof(Call),
                "the C struct has padding, or a field that is not listed");
  const auto call = read_sized<Call>(&given, given.size, Own::name);
  if constexpr (HasReserved<Call>) {
    if (call.reserved != 0)
      fail(Status::unsupported, Own::name, ": reserved: expected 0, got ", call.reserved);
  }
  Own own;
  pair_fields(call, own, Import{Own::name, sources});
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
    case GF_OP_HADAMARD:
      return import_as<gf_hadamard, Hadamard>(given, sources);
    case GF_OP_SPLIT_QKV:
      return import_as<gf_split_qkv, SplitQkv>(given, sources);
    case GF_OP_KV_APPEND:
      return import_as<gf_kv_append, KvAppend>(given, sources);
    case GF_OP_ATTENTION:
      return import_as<gf_attention, Attention>(given, sources);
    case GF_OP_CACHED_ATTENTION:
      return import_as<gf_cached_attention, CachedAttention>(given, sources);
    case GF_OP_LATENT_ATTENTION:
      return import_as<gf_latent_attention, LatentAttention>(given, sources);
    case GF_OP_CAUSAL_CONV:
      return import_as<gf_causal_conv, CausalConv>(given, sources);
    case GF_OP_GATED_DELTA:
      return import_as<gf_gated_delta, GatedDelta>(given, sources);
    case GF_OP_SAMPLE:
      return import_as<gf_sample, Sample>(given, sources);
    case GF_OP_ACCEPT_DRAFTS:
      return import_as<gf_accept_drafts, AcceptDrafts>(given, sources);
    case GF_OP_STREAM_NORM:
      return import_as<gf_stream_norm, StreamNorm>(given, sources);
    case GF_OP_SELECT_BLOCKS:
      return import_as<gf_select_blocks, SelectBlocks>(given, sources);
    case GF_OP_SPARSE_ATTENTION:
      return import_as<gf_sparse_attention, SparseAttention>(given, sources);
    case GF_OP_TRANSPOSED_MATMUL:
      return import_as<gf_transposed_matmul, TransposedMatmul>(given, sources);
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
  pair_fields(call, own, Export{});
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
