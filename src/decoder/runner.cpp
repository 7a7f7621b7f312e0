#include "decoder/runner.h"

#include <exception>
#include <thread>
#include <utility>

#include "backends/devices.h"
#include "base/interruption.h"

namespace gatefuse::decoder {

Runner::Runner(Model model, Device& device, const Capacity& capacity, const Placement& placement,
               Arithmetic arithmetic, int threads, const Progress& progress)
    : model_(std::move(model)),
      device_(device),
      arithmetic_(arithmetic),
      host_layers_(placement.host_layers),
      memory_(place_weights(model_, placement, device, progress)),
      buffers_(model_, capacity,
               [this](size_t bytes) { return memory_.emplace_back(device_.allocate(bytes)).get(); }),
      stream_(device.create_stream()) {
  upload_constants(buffers_, model_, device);
  const size_t bytes = workspace_bytes(model_, capacity, arithmetic, device);
  execution_ = {stream_.get(), memory_.emplace_back(device.allocate(bytes)).get(), bytes};
  if (device.info().host_memory) return;
  staging_ =
      device.allocate_staging(std::max(buffers_.logits.bytes(), host_layers_ != 0 ? buffers_.x.bytes() : 0));
  if (host_layers_ == 0) return;
  cpu_ = open_device("cpu", {threads});
  for (const Layer& layer : std::span(model_.layers).first(host_layers_)) {
    const Plan plan = cpu_->plan(layer.block.block(buffers_.x, buffers_.x, arithmetic));
    cpu_workspace_bytes_ = std::max(cpu_workspace_bytes_, plan.workspace_bytes);
  }
  cpu_workspace_ = cpu_->allocate(cpu_workspace_bytes_);
  if (placement.visit_bytes != 0) visits_.emplace(device, placement.visit_bytes, threads);
}

std::function<void()> Runner::on_host(size_t layer, const Tensor& x) {
  const model::MoeBlock& weights = model_.layers[layer].block;
  if (visits_ && x.shape[0] >= fewest_visit_tokens(weights, cpu_->info().threads)) {
    return [this, x, &weights] {
      device_.run(visits_->bring(weights, stream_.get()).block(x, x, arithmetic_), execution_);
    };
  }
  Tensor copy = x;
  copy.data = staging_.get();
  const Operation block = weights.block(copy, copy, arithmetic_);
  return [this, x, copy, block] {
    download(copy.at(), x);
    cpu_->run(block, {nullptr, cpu_workspace_.get(), cpu_workspace_bytes_});
    upload(x, copy.at());
  };
}

std::vector<std::vector<Operation>> Runner::segments(const StepShape& shape) const {
  std::vector<std::vector<Operation>> all;
  Program program(model_, buffers_, device_, arithmetic_, shape);
  program.embed();
  for (size_t layer = 0; layer < model_.layers.size(); ++layer) {
    program.mix(layer);
    // Nothing reads the last block's result unless logits are wanted.
    if (shape.outputs == 0 && layer + 1 == model_.layers.size()) break;
    if (layer < host_layers_) {
      all.push_back(std::exchange(program.operations, {}));
    } else {
      program.feed_forward(layer);
    }
  }
  // As many outputs as fit the buffer.
  program.predict(0, static_cast<int>(std::min<int64_t>(shape.outputs, buffers_.logits.shape[0])));
  all.push_back(std::move(program.operations));
  return all;
}

Runner::Pass Runner::build(const StepShape& shape, bool recorded) {
  Pass pass;
  size_t layer = 0;
  for (const std::vector<Operation>& operations : segments(shape)) {
    if (!pass.empty()) pass.push_back(on_host(layer++, buffers_.x.slice(0, 0, shape.tokens)));
    if (recorded) {
      pass.push_back(device_.record(operations, execution_));
      continue;
    }
    for (const Operation& operation : operations)
      pass.emplace_back([this, operation] { device_.run(operation, execution_); });
  }
  return pass;
}

std::vector<StageTime> Runner::profile_last_pass() {
  std::vector<Operation> all;
  for (const auto& operations : segments(last_shape_))
    all.insert(all.end(), operations.begin(), operations.end());
  return device_.profile(all, execution_);
}

// A download takes about as long as waking the readers, and as their work. So the loop's first item downloads
// the rows in parts, while the others wait for theirs. The first part waits for the device, and so goes
// ahead.
void Runner::deliver(int first, int count, ThreadPool& readers, const Receiver& receive) {
  const Tensor& logits = buffers_.logits;
  auto* rows = static_cast<std::byte*>(staging_ ? staging_.get() : logits.data);
  const int part = divide_up(count, 4);
  std::atomic<int> landed = staging_ ? 0 : count;
  const auto download_part = [&] {
    const int size = std::min(part, count - landed);
    download(rows + landed * logits.row_bytes(), logits.slice(0, landed, size));
    landed += size;
  };
  if (landed < count) download_part();
  const int first_item = landed < count ? -1 : 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  Team(readers).for_ranges(count - first_item, 1, [&](int64_t begin, int64_t end) {
    try {
      for (int64_t row = begin + first_item; row < end + first_item; ++row) {
        while (row < 0 && landed < count) download_part();
        while (row >= landed && !failed) std::this_thread::yield();
        if (row < 0 || failed) continue;
        receive(first + row, {reinterpret_cast<const float*>(rows + row * logits.row_bytes()),
                              static_cast<size_t>(logits.columns())});
      }
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

void Runner::run_reporting(const Pass& pass, const PassProgress& progress) {
  size_t done = 0;
  const auto report = [&] { progress(static_cast<double>(done) / static_cast<double>(pass.size())); };
  Interruption interruption(report);
  for (const auto& part : pass) {
    part();
    ++done;
    if (!interruption.goes_on()) interruption.rethrow_if_stopped();
  }
}

void Runner::run(const StepShape& shape, std::span<const int32_t> indices, const PassProgress& progress,
                 ThreadPool& readers, const Receiver& receive) {
  last_shape_ = shape;
  device_.upload(buffers_.indices.data, indices.data(), indices.size_bytes(), stream_.get());
  const auto most = static_cast<int>(buffers_.logits.shape[0]);
  if (shape.tokens == shape.sequences && shape.tokens == shape.outputs) {
    Pass& pass = recordings_[shape.tokens];
    if (pass.empty()) pass = build(shape, true);
    for (const auto& part : pass) part();
  } else if (progress) {
    run_reporting(build(shape, false), progress);
  } else {
    for (const auto& part : build(shape, false)) part();
  }
  for (int first = 0; first < shape.outputs; first += most) {
    const int count = std::min(most, shape.outputs - first);
    if (first != 0) {
      if (progress) progress(1);
      Program program(model_, buffers_, device_, arithmetic_, shape);
      program.predict(first, count);
      for (const Operation& operation : program.operations) device_.run(operation, execution_);
    }
    deliver(first, count, readers, receive);
  }
  if (shape.outputs == 0) wait();
}

}  // namespace gatefuse::decoder
