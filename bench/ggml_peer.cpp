// Blocks as one ggml graph. Its operations, their order and the scheduler are those that llama.cpp uses,
// because ggml fuses only the patterns that it knows.
#include <cmath>

#include "ggml_model.h"
#include "peer.h"
#include "timing.h"

namespace gatefuse::bench {
namespace {

constexpr size_t nodes_a_block = 96 + 2 * max_top_k;

// ggml lists axes from the innermost, so x is {H, T} and the slots are {H, k, T}.
class BlockGraph {
 public:
  BlockGraph(ggml_context* context, ggml_cgraph* graph, const GgmlBlock& block, int64_t tokens)
      : context_(context),
        graph_(graph),
        block_(block),
        routing_(block.source->weights.routing),
        tokens_(tokens) {}

  ggml_tensor* build(ggml_tensor* x) {
    ggml_tensor* normed =
        ggml_mul(context_, ggml_rms_norm(context_, x, block_.source->eps), block_.norm_weight);
    ggml_tensor* weights = emit(route(normed));
    ggml_tensor* update = sum_slots(emit(ggml_mul(context_, experts(normed), weights)));
    if (block_.shared_gate != nullptr) update = ggml_add(context_, update, shared_expert(normed));
    return emit(ggml_add(context_, scaled(update, block_.source->residual_scale), x));
  }

  ggml_tensor* ids() const { return ids_; }

 private:
  // Fixes a tensor's place in the order of the graph.
  ggml_tensor* emit(ggml_tensor* tensor) const {
    ggml_build_forward_expand(graph_, tensor);
    return tensor;
  }

  ggml_tensor* scaled(ggml_tensor* tensor, float scale) const {
    return scale == 1 ? tensor : ggml_scale(context_, tensor, scale);
  }

  ggml_tensor* biased(ggml_tensor* tensor, ggml_tensor* bias) const {
    return bias == nullptr ? tensor : ggml_add(context_, tensor, bias);
  }

  ggml_tensor* mask_groups(ggml_tensor* ranks) const {
    const int64_t members = ranks->ne[0] / routing_.groups;
    ggml_tensor* groups = ggml_reshape_3d(context_, ranks, members, routing_.groups, tokens_);
    ggml_tensor* best_two =
        ggml_get_rows(context_, ggml_reshape_4d(context_, groups, 1, members, routing_.groups, tokens_),
                      ggml_argsort_top_k(context_, groups, 2));
    ggml_tensor* sums =
        ggml_sum_rows(context_, ggml_reshape_3d(context_, best_two, 2, routing_.groups, tokens_));
    ggml_tensor* winners = ggml_argsort_top_k(
        context_, ggml_reshape_2d(context_, sums, routing_.groups, tokens_), routing_.top_groups);
    ggml_tensor* masked = ggml_set_rows(context_, ggml_fill(context_, groups, -INFINITY),
                                        ggml_get_rows(context_, groups, winners), winners);
    return ggml_reshape_2d(context_, masked, ranks->ne[0], tokens_);
  }

  // Sets ids_, and gives the weights {1, k, T}.
  ggml_tensor* route(ggml_tensor* x) {
    ggml_tensor* logits = biased(ggml_mul_mat(context_, block_.router, x), block_.router_bias);
    // For gpt-oss, the one model with a biased router, llama.cpp takes the softmax of the chosen logits
    // alone.
    const bool softmax = routing_.score == Score::softmax;
    const bool late_softmax = softmax && routing_.normalize && block_.router_bias != nullptr;
    ggml_tensor* scores = logits;
    if (!late_softmax) scores = softmax ? ggml_soft_max(context_, logits) : ggml_sigmoid(context_, logits);
    ggml_tensor* ranks = biased(scores, block_.selection_bias);
    ids_ = ggml_argsort_top_k(context_, routing_.groups > 1 ? mask_groups(ranks) : ranks, routing_.top_k);
    ggml_tensor* weights =
        ggml_get_rows(context_, ggml_reshape_3d(context_, scores, 1, scores->ne[0], tokens_), ids_);
    if (routing_.normalize) {
      ggml_tensor* rows = ggml_reshape_2d(context_, weights, routing_.top_k, tokens_);
      rows = late_softmax ? ggml_soft_max(context_, rows)
                          : ggml_div(context_, rows,
                                     ggml_clamp(context_, ggml_sum_rows(context_, rows), 0x1p-14F, INFINITY));
      weights = ggml_reshape_3d(context_, rows, 1, routing_.top_k, tokens_);
    }
    return scaled(weights, routing_.scale);
  }

  ggml_tensor* activate(ggml_tensor* gate, ggml_tensor* up) const {
    const Activation& activation = block_.source->weights.experts.gate_up.activation;
    switch (activation.kind) {
      case ActivationKind::swiglu:
        return ggml_swiglu_split(context_, gate, up);
      case ActivationKind::swiglu_clamped:
        return ggml_swiglu_oai(context_, gate, up, activation.alpha, activation.limit);
      case ActivationKind::geglu:
        return ggml_geglu_split(context_, gate, up);
      default:
        fail(Status::unsupported, "the comparison has no ggml graph for this activation");
    }
  }

  ggml_tensor* project(ggml_tensor* bank, ggml_tensor* bias, ggml_tensor* x) const {
    ggml_tensor* product = ggml_mul_mat_id(context_, bank, x, ids_);
    return bias == nullptr ? product : ggml_add_id(context_, product, bias, ids_);
  }

  ggml_tensor* experts(ggml_tensor* x) const {
    ggml_tensor* rows = ggml_reshape_3d(context_, x, x->ne[0], 1, tokens_);
    ggml_tensor* gated =
        activate(project(block_.gate, block_.gate_bias, rows), project(block_.up, block_.up_bias, rows));
    return project(block_.down, block_.down_bias, gated);
  }

  // All views come before the first addition, so that the additions are one run.
  ggml_tensor* sum_slots(ggml_tensor* slots) const {
    std::vector<ggml_tensor*> choices(routing_.top_k);
    for (size_t choice = 0; choice < choices.size(); ++choice) {
      choices[choice] =
          emit(ggml_view_2d(context_, slots, slots->ne[0], tokens_, slots->nb[2], choice * slots->nb[1]));
    }
    ggml_tensor* sum = choices.front();
    for (ggml_tensor* next : std::span(choices).subspan(1)) sum = emit(ggml_add(context_, sum, next));
    return sum;
  }

  ggml_tensor* shared_expert(ggml_tensor* x) const {
    ggml_tensor* gated =
        activate(ggml_mul_mat(context_, block_.shared_gate, x), ggml_mul_mat(context_, block_.shared_up, x));
    ggml_tensor* out = ggml_mul_mat(context_, block_.shared_down, gated);
    if (block_.shared_router == nullptr) return out;
    return ggml_mul(context_, out, ggml_sigmoid(context_, ggml_mul_mat(context_, block_.shared_router, x)));
  }

  ggml_context* context_;
  ggml_cgraph* graph_;
  const GgmlBlock& block_;
  const Routing& routing_;
  int64_t tokens_;
  ggml_tensor* ids_ = nullptr;
};

HostTensor download(const ggml_tensor* tensor) {
  HostTensor copy(static_cast<Type>(tensor->type), {tensor->ne[1], tensor->ne[0]});
  ggml_backend_tensor_get(tensor, copy.data(), 0, copy.bytes());
  return copy;
}

class GgmlRun final : public PeerRun {
 public:
  GgmlRun(const GgmlModel& model, std::span<const GgmlBlock> blocks, HostTensor input, bool keep_ids);

  double time_once() override;
  HostTensor output() const override { return download(out_); }
  HostTensor ids() const override { return download(ids_); }

 private:
  HostTensor input_;
  ggml_context_ptr context_;
  ggml_backend_buffer_ptr input_buffer_;
  ggml_backend_sched_ptr scheduler_;
  ggml_cgraph* graph_ = nullptr;
  ggml_tensor* x_ = nullptr;
  ggml_tensor* out_ = nullptr;
  ggml_tensor* ids_ = nullptr;
};

GgmlRun::GgmlRun(const GgmlModel& model, std::span<const GgmlBlock> blocks, HostTensor input, bool keep_ids)
    : input_(std::move(input)), context_(make_context(blocks.size() * nodes_a_block)) {
  const size_t nodes = blocks.size() * nodes_a_block;
  const int64_t tokens = input_.view().rows();
  std::vector<ggml_backend_t> backends = model.backends();
  // The input gets device memory of its own, or the scheduler would copy it from the host in the timed part.
  x_ = ggml_new_tensor_2d(context_.get(), GGML_TYPE_F32, input_.view().columns(), tokens);
  input_buffer_.reset(ggml_backend_alloc_ctx_tensors(context_.get(), backends.front()));

  graph_ = ggml_new_graph_custom(context_.get(), nodes, false);
  out_ = x_;
  ggml_tensor* last_ids = nullptr;
  for (const GgmlBlock& block : blocks) {
    BlockGraph builder(context_.get(), graph_, block, tokens);
    out_ = builder.build(out_);
    last_ids = builder.ids();
  }
  ggml_set_output(out_);
  if (keep_ids) {
    ids_ = ggml_cont(context_.get(), last_ids);
    ggml_set_output(ids_);
    ggml_build_forward_expand(graph_, ids_);
  }
  scheduler_.reset(ggml_backend_sched_new(backends.data(), nullptr, static_cast<int>(backends.size()), nodes,
                                          false, true));
  if (!input_buffer_ || !ggml_backend_sched_alloc_graph(scheduler_.get(), graph_)) {
    fail(Status::out_of_memory, "ggml cannot allocate its graph for ", tokens, " tokens");
  }
  if (!keep_ids && ggml_backend_sched_get_n_splits(scheduler_.get()) != 1) {
    fail(Status::unsupported,
         "ggml would run part of this graph on another device, which is no fair comparison");
  }
}

double GgmlRun::time_once() {
  ggml_backend_tensor_set(x_, input_.data(), 0, input_.bytes());
  const cli::Stopwatch watch;
  const ggml_status status = ggml_backend_sched_graph_compute(scheduler_.get(), graph_);
  const double seconds = watch.seconds();
  if (status != GGML_STATUS_SUCCESS) fail(Status::device_error, "ggml: ", ggml_status_to_string(status));
  return seconds;
}

struct GgmlPeer final : PeerModel {
  GgmlPeer(const cli::Chain& chain, const DeviceInfo& ours, bool repack)
      : model(chain, find_ggml_device(ours), ours.threads, repack) {}

  std::unique_ptr<PeerRun> prepare(size_t first_block, size_t blocks, const HostTensor& input,
                                   bool keep_ids) const override {
    return std::make_unique<GgmlRun>(model, model.blocks().subspan(first_block, blocks), input, keep_ids);
  }

  GgmlModel model;
};

}  // namespace

const char* program_name() { return "gatefuse-versus-ggml"; }

std::string peer_text(const DeviceInfo& ours) {
  return join_text("ggml ", ggml_version(), " on ", ggml_backend_dev_name(find_ggml_device(ours)));
}

std::vector<std::unique_ptr<PeerModel>> place_for_peer(const cli::Chain& chain, const DeviceInfo& ours) {
  std::vector<std::unique_ptr<PeerModel>> models;
  models.push_back(std::make_unique<GgmlPeer>(chain, ours, false));
  if (!ours.host_memory) return models;
  auto repacked = std::make_unique<GgmlPeer>(chain, ours, true);
  if (repacked->model.repacked()) models.push_back(std::move(repacked));
  return models;
}

}  // namespace gatefuse::bench
