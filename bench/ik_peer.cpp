// Blocks as one graph of ik_llama.cpp's ggml, on the CPU, with the fused operations that its models use.
#include <ggml-alloc.h>
#include <ggml-backend.h>

#include "base/pages.h"
#include "ggml_types.h"
#include "peer.h"
#include "progress.h"
#include "timing.h"

// What its option --run-time-repack calls. The header is not installed.
extern "C" void iqk_repack_tensor(ggml_tensor* tensor);

namespace gatefuse::bench {
namespace {

template <class Object>
using Owned = std::unique_ptr<Object, void (*)(Object*)>;

constexpr size_t nodes_a_block = 32;

Owned<ggml_context> make_context(size_t tensors) {
  const size_t bytes = tensors * ggml_tensor_overhead() + ggml_graph_overhead_custom(tensors, false);
  return {ggml_init({.mem_size = bytes, .mem_buffer = nullptr, .no_alloc = true}), ggml_free};
}

struct Block {
  const weights::MoeBlock* source;
  ggml_tensor* norm_weight;
  ggml_tensor* router;
  ggml_tensor* gate;
  ggml_tensor* up;
  ggml_tensor* down;
};

void require_plain(const weights::MoeBlock& block) {
  const auto& [router, router_bias, routing, experts, shared, folds] = block.weights;
  const GateUp& gate_up = experts.gate_up;
  if (router_bias || routing.bias || routing.score != Score::softmax || !routing.normalize ||
      routing.groups != 1 || routing.scale != 1 || block.residual_scale != 1 || shared.gate ||
      gate_up.gate_bias || gate_up.up_bias || experts.down_bias || gate_up.gate.type != gate_up.up.type ||
      gate_up.activation.kind != ActivationKind::swiglu) {
    fail(Status::unsupported, "the comparison with ik_llama.cpp has a graph only for blocks like Qwen3's");
  }
}

class Run final : public PeerRun {
 public:
  Run(ggml_backend_t backend, std::span<const Block> blocks, HostTensor input, bool keep_ids)
      : backend_(backend),
        input_(std::move(input)),
        context_(make_context(blocks.size() * nodes_a_block)),
        allocator_(ggml_gallocr_new(ggml_backend_cpu_buffer_type()), ggml_gallocr_free),
        graph_(ggml_new_graph_custom(context_.get(), blocks.size() * nodes_a_block, false)),
        x_(ggml_new_tensor_2d(context_.get(), GGML_TYPE_F32, input_.view().columns(), input_.view().rows())),
        out_(x_) {
    ggml_set_input(x_);
    for (const Block& block : blocks) out_ = add_block(block, out_);
    ggml_set_output(out_);
    ggml_build_forward_expand(graph_, out_);
    if (keep_ids) ggml_set_output(ids_->view_src);
    if (!ggml_gallocr_alloc_graph(allocator_.get(), graph_))
      fail(Status::out_of_memory, "ik_llama.cpp cannot allocate its graph");
  }

  double time_once() override {
    ggml_backend_tensor_set(x_, input_.data(), 0, input_.bytes());
    const cli::Stopwatch watch;
    const ggml_status status = ggml_backend_graph_compute(backend_, graph_);
    const double seconds = watch.seconds();
    if (status != GGML_STATUS_SUCCESS)
      fail(Status::device_error, "ik_llama.cpp: ", ggml_status_to_string(status));
    return seconds;
  }

  HostTensor output() const override { return copy_of(out_); }
  HostTensor ids() const override { return copy_of(ids_); }

 private:
  static HostTensor copy_of(const ggml_tensor* tensor) {
    Tensor view =
        Tensor::dense(tensor->data, static_cast<Type>(tensor->type), {tensor->ne[1], tensor->ne[0]});
    view.strides[0] = static_cast<int64_t>(tensor->nb[1]);
    return HostTensor::copy_of(view);
  }

  ggml_tensor* add_block(const Block& block, ggml_tensor* x) {
    ggml_context* context = context_.get();
    const int64_t tokens = x->ne[1];
    const int top_k = block.source->weights.routing.top_k;
    ggml_tensor* normed = ggml_fused_rms_norm(context, x, block.norm_weight, block.source->eps);
    ggml_tensor* scores = ggml_soft_max(context, ggml_mul_mat(context, block.router, normed));
    ids_ = ggml_top_k(context, scores, top_k);
    ggml_tensor* weights = ggml_reshape_2d(
        context, ggml_get_rows(context, ggml_reshape_3d(context, scores, 1, scores->ne[0], tokens), ids_),
        top_k, tokens);
    weights = ggml_reshape_3d(context, ggml_div(context, weights, ggml_sum_rows(context, weights)), 1, top_k,
                              tokens);
    ggml_build_forward_expand(graph_, weights);
    ggml_tensor* gated =
        ggml_moe_up_gate(context, block.up, block.gate, ggml_reshape_3d(context, normed, x->ne[0], 1, tokens),
                         ids_, GGML_UNARY_OP_SILU);
    return ggml_add(
        context, ggml_mul_multi_add(context, ggml_mul_mat_id(context, block.down, gated, ids_), weights), x);
  }

  ggml_backend_t backend_;
  HostTensor input_;
  Owned<ggml_context> context_;
  Owned<ggml_gallocr> allocator_;
  ggml_cgraph* graph_;
  ggml_tensor* x_;
  ggml_tensor* out_;
  ggml_tensor* ids_ = nullptr;
};

class Model final : public PeerModel {
 public:
  Model(const cli::Chain& chain, int threads, bool repack)
      : backend_(ggml_backend_cpu_init(), ggml_backend_free),
        context_(make_context(chain.blocks.size() * nodes_a_block)),
        huge_pages_(!chain.file) {
    ggml_backend_cpu_set_n_threads(backend_.get(), threads);
    for (const weights::MoeBlock& block : chain.blocks) {
      cli::show_progress("placing ik_llama.cpp's weights", blocks_.size(), chain.blocks.size());
      require_plain(block);
      const Experts& experts = block.weights.experts;
      blocks_.push_back({&block, copy(block.norm_weight, false), copy(block.weights.router, false),
                         copy(experts.gate_up.gate, repack), copy(experts.gate_up.up, repack),
                         copy(experts.down, repack)});
    }
  }

  std::unique_ptr<PeerRun> prepare(size_t first_block, size_t blocks, const HostTensor& input,
                                   bool keep_ids) const override {
    return std::make_unique<Run>(backend_.get(), std::span(blocks_).subspan(first_block, blocks), input,
                                 keep_ids);
  }

 private:
  ggml_tensor* copy(const Tensor& source, bool repack) {
    const auto shape = std::span(source.shape).first(source.rank);
    const std::vector<int64_t> reversed(shape.rbegin(), shape.rend());
    ggml_tensor* tensor = ggml_new_tensor(context_.get(), to_ggml(source.type), source.rank, reversed.data());
    const size_t bytes = ggml_nbytes(tensor);
    ggml_backend_buffer_t buffer =
        buffers_.emplace_back(ggml_backend_alloc_buffer(backend_.get(), bytes), ggml_backend_buffer_free)
            .get();
    if (buffer == nullptr) fail(Status::out_of_memory, "ik_llama.cpp cannot allocate ", bytes, " bytes");
    ggml_backend_tensor_alloc(buffer, tensor, ggml_backend_buffer_get_base(buffer));
    if (huge_pages_) prefer_huge_pages(tensor->data, bytes);
    copy_rows(source, Tensor::dense(tensor->data, source.type, shape));
    if (repack) iqk_repack_tensor(tensor);
    return tensor;
  }

  Owned<ggml_backend> backend_;
  Owned<ggml_context> context_;
  bool huge_pages_;  // as our made-up weights get
  std::vector<Owned<ggml_backend_buffer>> buffers_;
  std::vector<Block> blocks_;
};

}  // namespace

const char* program_name() { return "gatefuse-versus-ik"; }

std::string peer_text(const DeviceInfo& ours) {
  if (!ours.host_memory) fail(Status::unsupported, "ik_llama.cpp is compared on the CPU only");
  return "ik_llama.cpp's ggml";
}

std::vector<std::unique_ptr<PeerModel>> place_for_peer(const cli::Chain& chain, const DeviceInfo& ours) {
  std::vector<std::unique_ptr<PeerModel>> models;
  for (const bool repack : {false, true})
    models.push_back(std::make_unique<Model>(chain, std::max(ours.threads, 1), repack));
  return models;
}

}  // namespace gatefuse::bench
