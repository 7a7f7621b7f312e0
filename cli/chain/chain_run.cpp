#include "chain/chain_run.h"

#include <algorithm>

#include "timing.h"

namespace gatefuse::cli {
namespace {

double used(const std::vector<int64_t>& loads) {
  return static_cast<double>(std::ssize(loads) - std::ranges::count(loads, 0));
}

std::vector<int64_t> count_loads(const HostTensor& ids, int64_t experts) {
  std::vector<int64_t> loads(experts);
  for (const int32_t id : std::span(ids.data<int32_t>(), ids.bytes() / sizeof(int32_t))) {
    if (id < 0 || id >= experts) fail(Status::internal, "the router chose expert ", id, " of ", experts);
    ++loads[id];
  }
  return loads;
}

}  // namespace

double Trace::experts_used() const {
  double sum = 0;
  for (const auto& layer : loads) sum += used(layer);
  return sum / static_cast<double>(loads.size());
}

double Trace::busiest_load() const {
  double sum = 0;
  for (const auto& layer : loads) sum += static_cast<double>(std::ranges::max(layer));
  return sum / static_cast<double>(loads.size());
}

double Trace::bytes_read(const Chain& chain) const {
  double sum = 0;
  for (size_t layer = 0; layer < loads.size(); ++layer) {
    sum += cli::bytes_read(chain.blocks[layer].weights, used(loads[layer]));
  }
  return sum / static_cast<double>(loads.size());
}

ChainRun::ChainRun(Device& device, std::span<const weights::PlacedBlock> blocks, HostTensor input,
                   Arithmetic arithmetic)
    : device_(device), input_(std::move(input)), stream_(device.create_stream()) {
  x_memory_ = device.allocate(input_.bytes());
  x_ = input_.view();
  x_.data = x_memory_.get();
  ids_memory_ = device.allocate(x_.shape[0] * max_top_k * sizeof(int32_t));
  size_t workspace_bytes = 0;
  for (const weights::PlacedBlock& block : blocks) {
    operations_.emplace_back(block.block(x_, x_, arithmetic));
    workspace_bytes = std::max({workspace_bytes, device.plan(operations_.back()).workspace_bytes,
                                device.plan(traced(operations_.back())).workspace_bytes});
  }
  workspace_ = device.allocate(workspace_bytes);
  execution_ = {stream_.get(), workspace_.get(), workspace_bytes};
}

double ChainRun::time_once() {
  if (!replay_) replay_ = device_.record(operations_, execution_);
  reset();
  const Stopwatch watch;
  replay_();
  device_.synchronize(stream_.get());
  return watch.seconds();
}

HostTensor ChainRun::output() const { return download(x_); }

const char* ChainRun::kernel() const { return device_.plan(operations_.front()).kernel; }

std::vector<StageTime> ChainRun::stages(double seconds) {
  constexpr size_t most_runs = 15;
  std::vector<std::vector<StageTime>> runs;
  const Stopwatch watch;
  do {
    reset();
    runs.push_back(device_.profile(operations_, execution_));
  } while (runs.size() < most_runs && watch.seconds() < seconds);

  std::vector<StageTime> stages = runs.front();
  for (size_t index = 0; index < stages.size(); ++index) {
    std::vector<double> times;
    times.reserve(runs.size());
    for (const auto& run : runs) times.push_back(run.at(index).seconds);
    stages[index].seconds = median(times) / static_cast<double>(operations_.size());
  }
  return stages;
}

Trace ChainRun::trace(std::span<SampledRow> samples) {
  Trace trace;
  reset();
  for (size_t layer = 0; layer < operations_.size(); ++layer) {
    const MoeLayer call = traced(operations_[layer]);
    for (SampledRow& sample : samples) {
      if (sample.layer == layer) sample.x = download(x_.slice(0, sample.token, 1));
    }
    device_.run(call, execution_);
    trace.loads.push_back(count_loads(download(call.chosen_ids), call.weights.experts.count()));
    for (SampledRow& sample : samples) {
      if (sample.layer != layer) continue;
      sample.out = download(x_.slice(0, sample.token, 1));
      sample.ids = download(call.chosen_ids.slice(0, sample.token, 1));
    }
  }
  trace.output = output();
  return trace;
}

MoeLayer ChainRun::traced(const Operation& operation) const {
  MoeLayer call = std::get<MoeLayer>(operation);
  call.chosen_ids = Tensor::dense(ids_memory_.get(), Type::i32, {x_.shape[0], call.weights.routing.top_k});
  return call;
}

void ChainRun::reset() { device_.upload(x_.data, input_.data(), input_.bytes(), stream_.get()); }

HostTensor ChainRun::download(const Tensor& tensor) const {
  HostTensor copy(tensor.type, {tensor.shape[0], tensor.shape[1]});
  device_.download(copy.data(), tensor.data, copy.bytes(), stream_.get());
  return copy;
}

}  // namespace gatefuse::cli
