#include "ggml_model.h"

#include <algorithm>
#include <cstdio>

#include "base/pages.h"
#include "ggml_types.h"
#include "progress.h"

namespace gatefuse::bench {
namespace {

template <class Function>
Function extension(ggml_backend_dev_t device, const char* name) {
  return reinterpret_cast<Function>(
      ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device), name));
}

ggml_backend_ptr start_backend(ggml_backend_dev_t device, int threads) {
  ggml_backend_ptr backend(device != nullptr ? ggml_backend_dev_init(device, nullptr) : nullptr);
  if (!backend) fail(Status::device_error, "ggml cannot start its back end");
  const auto set_threads = extension<ggml_backend_set_n_threads_t>(device, "ggml_backend_set_n_threads");
  if (set_threads != nullptr) set_threads(backend.get(), std::max(threads, 1));
  return backend;
}

// A multiplication by this weight, to ask a device about.
ggml_tensor* trial_product(ggml_context* context, ggml_tensor* weight) {
  constexpr int64_t tokens = 512;
  if (weight->ne[2] == 1) {
    return ggml_mul_mat(context, weight, ggml_new_tensor_2d(context, GGML_TYPE_F32, weight->ne[0], tokens));
  }
  return ggml_mul_mat_id(context, weight,
                         ggml_new_tensor_3d(context, GGML_TYPE_F32, weight->ne[0], 1, tokens),
                         ggml_new_tensor_2d(context, GGML_TYPE_I32, 1, tokens));
}

}  // namespace

ggml_backend_dev_t find_ggml_device(const DeviceInfo& ours) {
  const auto log_trouble = [](ggml_log_level level, const char* text, void* /*state*/) {
    if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
  };
  ggml_log_set(log_trouble, nullptr);
  if (ggml_backend_dev_count() == 0) ggml_backend_load_all();
  const std::string kind = ours.name.starts_with("vulkan") ? "Vulkan" : "CUDA";
  const std::string wanted = ours.host_memory ? "CPU" : kind + ours.name.substr(ours.name.find(':') + 1);
  ggml_backend_dev_t device = ggml_backend_dev_by_name(wanted.c_str());
  if (device == nullptr) fail(Status::unsupported, "this build of ggml has no device ", wanted);
  return device;
}

ggml_context_ptr make_context(size_t tensors) {
  const size_t bytes = tensors * ggml_tensor_overhead() + ggml_graph_overhead_custom(tensors, false);
  return ggml_context_ptr(ggml_init({.mem_size = bytes, .mem_buffer = nullptr, .no_alloc = true}));
}

GgmlModel::GgmlModel(const cli::Chain& chain, ggml_backend_dev_t device, int threads, bool repack)
    : device_(device),
      huge_pages_(!chain.file && ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU),
      context_(make_context(chain.blocks.size() * sizeof(GgmlBlock) / sizeof(void*))) {
  backends_.push_back(start_backend(device, threads));
  ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  if (device != cpu) backends_.push_back(start_backend(cpu, threads));
  const auto layouts =
      extension<ggml_backend_dev_get_extra_bufts_t>(device, "ggml_backend_dev_get_extra_bufts");
  if (repack && layouts != nullptr) {
    for (auto* layout = layouts(device); *layout != nullptr; ++layout) special_layouts_.push_back(*layout);
  }
  for (const weights::MoeBlock& block : chain.blocks) {
    cli::show_progress("placing ggml's weights", blocks_.size(), chain.blocks.size());
    const auto& [router, router_bias, routing, experts, shared, folds] = block.weights;
    blocks_.push_back({&block, copy(block.norm_weight), copy(router), copy(router_bias), copy(routing.bias),
                       copy(experts.gate_up.gate), copy(experts.gate_up.up), copy(experts.down),
                       copy(experts.gate_up.gate_bias), copy(experts.gate_up.up_bias),
                       copy(experts.down_bias), copy(shared.gate), copy(shared.up), copy(shared.down),
                       copy(shared.router)});
  }
}

std::vector<ggml_backend_t> GgmlModel::backends() const {
  std::vector<ggml_backend_t> all;
  all.reserve(backends_.size());
  for (const ggml_backend_ptr& backend : backends_) all.push_back(backend.get());
  return all;
}

ggml_backend_buffer_type_t GgmlModel::buffer_type(ggml_tensor* weight) const {
  if (!ggml_is_quantized(weight->type)) return ggml_backend_dev_buffer_type(device_);
  for (ggml_backend_buffer_type_t layout : special_layouts_) {
    const ggml_context_ptr context = make_context(8);
    const ggml_backend_buffer_ptr empty(ggml_backend_buft_alloc_buffer(layout, 0));
    weight->buffer = empty.get();
    const bool served = ggml_backend_dev_supports_op(device_, trial_product(context.get(), weight));
    weight->buffer = nullptr;
    if (served) return layout;
  }
  return ggml_backend_dev_buffer_type(device_);
}

ggml_tensor* GgmlModel::copy(const Tensor& source) {
  if (!source) return nullptr;
  const auto shape = std::span(source.shape).first(source.rank);
  const std::vector<int64_t> reversed(shape.rbegin(), shape.rend());
  ggml_tensor* tensor = ggml_new_tensor(context_.get(), to_ggml(source.type), source.rank, reversed.data());
  ggml_backend_buffer_type_t type = buffer_type(tensor);
  const bool plain = type == ggml_backend_dev_buffer_type(device_);
  repacked_ = repacked_ || !plain;

  const size_t bytes = ggml_backend_buft_get_alloc_size(type, tensor);
  ggml_backend_buffer_t buffer = buffers_.emplace_back(ggml_backend_buft_alloc_buffer(type, bytes)).get();
  if (buffer == nullptr || ggml_backend_tensor_alloc(buffer, tensor, ggml_backend_buffer_get_base(buffer)) !=
                               GGML_STATUS_SUCCESS) {
    fail(Status::out_of_memory, "ggml cannot allocate ", bytes, " bytes");
  }
  ggml_backend_buffer_set_usage(buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
  if (huge_pages_) prefer_huge_pages(ggml_backend_buffer_get_base(buffer), bytes);
  if (plain) {
    for (int64_t matrix = 0; matrix < tensor->ne[2]; ++matrix) {
      ggml_backend_tensor_set(tensor, source.at(matrix), matrix * tensor->nb[2], tensor->nb[2]);
    }
  } else {
    // Repacking takes the whole tensor at once.
    ggml_backend_tensor_set(tensor, HostTensor::copy_of(source).data(), 0, ggml_nbytes(tensor));
  }
  return tensor;
}

}  // namespace gatefuse::bench
