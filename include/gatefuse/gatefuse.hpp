// The C API for C++17: handles that close themselves, and exceptions for statuses.
#pragma once

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "gatefuse/gatefuse.h"

namespace gf {

class Error : public std::runtime_error {
 public:
  Error(gf_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  gf_status status() const { return status_; }

 private:
  gf_status status_;
};

inline void check(gf_status status) {
  if (status != GF_OK) throw Error(status, gf_last_error());
}

inline gf_tensor dense(const void* data, gf_type type, std::initializer_list<int64_t> shape) {
  if (shape.size() > GF_MAX_RANK) throw Error(GF_INVALID_ARGUMENT, "a tensor has at most 4 axes");
  gf_tensor tensor{const_cast<void*>(data), type, static_cast<int32_t>(shape.size()), {}, {}};
  std::copy(shape.begin(), shape.end(), tensor.shape);
  return tensor;
}

// Device memory or a stream. It keeps its device open.
using Resource = std::unique_ptr<void, std::function<void(void*)>>;

// Copies share one device.
class Device {
 public:
  explicit Device(const std::string& name = "auto",
                  const gf_device_options& options = GF_INIT(gf_device_options)) {
    gf_device* device = nullptr;
    check(gf_device_open(name.c_str(), &options, &device));
    handle_.reset(device, gf_device_close);
  }

  explicit Device(const gf_vulkan_handles& handles,
                  const gf_device_options& options = GF_INIT(gf_device_options)) {
    gf_device* device = nullptr;
    check(gf_device_open_vulkan(&handles, &options, &device));
    handle_.reset(device, gf_device_close);
  }

  static std::vector<std::string> list() {
    const char* const* names = nullptr;
    size_t count = 0;
    check(gf_device_list(&names, &count));
    return {names, names + count};
  }

  gf_device* get() const { return handle_.get(); }
  gf_device_info info() const {
    auto info = GF_INIT(gf_device_info);
    check(gf_device_describe(get(), &info));
    return info;
  }

  Resource allocate(size_t bytes) const {
    void* memory = nullptr;
    check(gf_memory_allocate(get(), bytes, &memory));
    return {memory, [device = handle_](void* held) { gf_memory_free(device.get(), held); }};
  }
  Resource create_stream() const {
    void* stream = nullptr;
    check(gf_stream_create(get(), &stream));
    return {stream, [device = handle_](void* held) { gf_stream_destroy(device.get(), held); }};
  }
  void upload(void* to, const void* from, size_t bytes, void* stream = nullptr) const {
    check(gf_memory_upload(get(), to, from, bytes, stream));
  }
  void download(void* to, const void* from, size_t bytes, void* stream = nullptr) const {
    check(gf_memory_download(get(), to, from, bytes, stream));
  }
  void synchronize(void* stream = nullptr) const { check(gf_stream_synchronize(get(), stream)); }

  // A call is any struct of operators.h. One that is invalid throws.
  template <class Call>
  bool supports(const Call& call) const {
    const gf_status status = gf_query(get(), &call.op, nullptr);
    if (status != GF_UNSUPPORTED) check(status);
    return status == GF_OK;
  }
  template <class Call>
  gf_plan plan(const Call& call) const {
    auto plan = GF_INIT(gf_plan);
    check(gf_query(get(), &call.op, &plan));
    return plan;
  }
  template <class Call>
  void run(const Call& call, void* workspace, size_t workspace_bytes, void* stream = nullptr) const {
    auto execution = GF_INIT(gf_execution);
    execution.stream = stream;
    execution.workspace = workspace;
    execution.workspace_bytes = workspace_bytes;
    check(gf_run(get(), &call.op, &execution));
  }
  // The result replays the calls.
  std::function<void()> record(const std::vector<const gf_operator*>& calls, void* workspace,
                               size_t workspace_bytes, void* stream = nullptr) const {
    auto execution = GF_INIT(gf_execution);
    execution.stream = stream;
    execution.workspace = workspace;
    execution.workspace_bytes = workspace_bytes;
    gf_recording* recording = nullptr;
    check(gf_record(get(), calls.data(), calls.size(), &execution, &recording));
    return [held = std::shared_ptr<gf_recording>(recording, gf_recording_close)] {
      check(gf_replay(held.get()));
    };
  }

 private:
  std::shared_ptr<gf_device> handle_;
};

// A call that keeps its weights alive.
struct MoeLayer : gf_moe_layer {
  std::shared_ptr<gf_weights> weights;
};

// Copies share one file.
class Gguf {
 public:
  explicit Gguf(const std::string& path) {
    gf_gguf* file = nullptr;
    check(gf_gguf_open(path.c_str(), &file));
    handle_.reset(file, gf_gguf_close);
  }

  gf_gguf* get() const { return handle_.get(); }

  std::optional<gf_value> value(const std::string& key) const {
    return read(gf_gguf_value, gf_gguf_find_key(get(), key.c_str()));
  }
  std::optional<gf_tensor> tensor(const std::string& name) const {
    return read(gf_gguf_tensor, gf_gguf_find_tensor(get(), name.c_str()));
  }

  std::vector<int32_t> moe_layers() const {
    size_t count = 0;
    check(gf_gguf_moe_layers(get(), nullptr, 0, &count));
    std::vector<int32_t> layers(count);
    check(gf_gguf_moe_layers(get(), layers.data(), layers.size(), &count));
    return layers;
  }
  MoeLayer load_moe(const Device& device, int32_t layer = GF_FIRST_MOE_LAYER, uint32_t flags = 0) const {
    MoeLayer call{GF_MOE_LAYER_INIT, nullptr};
    gf_weights* weights = nullptr;
    check(gf_gguf_load_moe(get(), layer, flags, device.get(), &call, &weights));
    call.weights.reset(weights, gf_weights_close);
    return call;
  }

 private:
  template <class Result>
  std::optional<Result> read(gf_status (*getter)(const gf_gguf*, int64_t, gf_bytes*, Result*),
                             int64_t index) const {
    if (index < 0) return {};
    Result result{};
    check(getter(get(), index, nullptr, &result));
    return result;
  }

  std::shared_ptr<gf_gguf> handle_;
};

}  // namespace gf
