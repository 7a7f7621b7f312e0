#include "rows/row_run.h"

#include <algorithm>

#include "backends/devices.h"
#include "base/portable.h"
#include "conformance/compare.h"
#include "text.h"
#include "timing.h"

namespace gatefuse::cli {
namespace {

using Role = Workload::Role;

constexpr int64_t most_sets = 8192;
constexpr int64_t fewest_gpu_calls = 16;  // which hide the cost of a launch and a wait
constexpr int64_t checked_tokens = 8;

HostTensor count_tokens(Role role, int64_t sets, int64_t tokens) {
  HostTensor indices(Type::i32, {sets * tokens});
  for (int64_t i = 0; i < sets * tokens; ++i) {
    const int64_t token = i % tokens;
    indices.data<int32_t>()[i] =
        static_cast<int32_t>(role == Role::positions ? token : token * Workload::table_rows / tokens);
  }
  return indices;
}

}  // namespace

RowRun::RowRun(Device& device, const Workload& workload, int64_t tokens)
    : device_(device), workload_(workload), tokens_(tokens), stream_(device.create_stream()) {
  const DeviceInfo& info = device.info();
  sets_ = std::clamp<int64_t>(
      divide_up(4 * static_cast<int64_t>(info.cache_bytes), tokens * workload.token_bytes), 1, most_sets);
  calls_ = info.host_memory ? sets_ : round_up(fewest_gpu_calls, sets_);
  double needed = 0;
  for (const Workload::Array& array : workload.arrays) {
    const Tensor& view = array.content.view();
    if (array.role != Role::constant)
      needed += static_cast<double>(sets_ * tokens * view.slice(0, 0, 1).bytes());
  }
  if (info.memory_bytes != 0 && needed > 0.8 * static_cast<double>(info.memory_bytes)) {
    fail(Status::out_of_memory, count_text(tokens, "token"), " need ", bytes_text(needed), ", and ",
         info.name, " has ", bytes_text(info.memory_bytes), "; give fewer --tokens");
  }
  for (const Workload::Array& array : workload.arrays) views_.push_back(place(array));
}

Tensor RowRun::place(const Workload::Array& array) {
  const bool counts = array.role == Role::segments || array.role == Role::positions;
  const HostTensor content = counts ? count_tokens(array.role, sets_, tokens_) : array.content;
  Tensor view = content.view();
  if (array.role != Role::constant) view.shape[0] = sets_ * tokens_;
  const auto bytes = static_cast<size_t>(view.bytes());
  view.data = memory_.emplace_back(device_.allocate(bytes)).get();
  for (size_t done = 0; done < bytes; done += content.bytes()) {
    device_.upload(view.at() + done, content.data(), std::min(content.bytes(), bytes - done), stream_.get());
  }
  return view;
}

Operation RowRun::call(int64_t set) const {
  std::vector<Tensor> views = views_;
  for (size_t i = 0; i < views.size(); ++i) {
    if (workload_.arrays[i].role != Role::constant) views[i] = views[i].slice(0, set * tokens_, tokens_);
  }
  return workload_.call(views);
}

// The arrays of a call on this token alone.
std::vector<HostTensor> RowRun::download_token(int64_t token) const {
  std::vector<HostTensor> arrays;
  for (size_t i = 0; i < views_.size(); ++i) {
    const Workload::Array& array = workload_.arrays[i];
    if (array.role == Role::constant) {
      arrays.push_back(array.content);
      continue;
    }
    const Tensor entry = views_[i].slice(0, array.role == Role::positions ? 0 : token, 1);
    const HostTensor& copy = arrays.emplace_back(entry.type, std::span(entry.shape).first(entry.rank));
    device_.download(copy.data(), entry.data, copy.bytes(), stream_.get());
  }
  return arrays;
}

conformance::Verdict RowRun::check() {
  const int64_t count = std::min(checked_tokens, tokens_);
  const auto token_of = [&](int64_t sample) {
    return sample * (tokens_ - 1) / std::max<int64_t>(count - 1, 1);
  };
  std::vector<std::vector<HostTensor>> expected;
  const std::unique_ptr<Device> reference = open_device("reference");
  for (int64_t sample = 0; sample < count; ++sample) {
    std::vector<Tensor> views;
    for (const HostTensor& array : expected.emplace_back(download_token(token_of(sample))))
      views.push_back(array.view());
    reference->run(workload_.call(views), {});
  }
  device_.run(call(0), {stream_.get()});

  conformance::Verdict verdict;
  for (int64_t sample = 0; sample < count; ++sample) {
    const std::vector<HostTensor> got = download_token(token_of(sample));
    for (size_t i = 0; i < got.size(); ++i) {
      if (!workload_.arrays[i].written) continue;
      const Tensor& output = got[i].view();
      const double rounded =
          output.type == Type::f32 ? conformance::single_tolerance : conformance::general_tolerance;
      verdict.merge(conformance::compare("output", output, reference::load(expected[sample][i].view()),
                                         {workload_.exact ? 0 : rounded}));
    }
  }
  return verdict;
}

double RowRun::time_once() {
  if (!replay_) {
    std::vector<Operation> operations;
    operations.reserve(calls_);
    for (int64_t i = 0; i < calls_; ++i) operations.push_back(call(i % sets_));
    replay_ = device_.record(operations, {stream_.get()});
  }
  const Stopwatch watch;
  replay_();
  device_.synchronize(stream_.get());
  return watch.seconds() / static_cast<double>(calls_);
}

}  // namespace gatefuse::cli
