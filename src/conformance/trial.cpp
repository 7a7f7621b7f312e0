#include "conformance/trial.h"

#include <cmath>
#include <cstring>

#include "base/half.h"

namespace gatefuse::conformance {
namespace {

struct Tokens {
  int64_t first = 0;
  int64_t count = 0;

  Tensor of(const Tensor& view) const { return view.slice(0, first, count); }
};

void require_same_bits(const Tensor& got, const Tensor& expected, const std::string& what) {
  const int64_t rows = got.empty() ? 0 : got.rows();
  const auto bytes = static_cast<size_t>(got.row_bytes());
  std::vector<int64_t> differing;
  for (int64_t row = 0; row < rows; ++row) {
    if (std::memcmp(got.row(row), expected.row(row), bytes) != 0) differing.push_back(row);
  }
  if (differing.empty()) return;
  const int64_t row = differing.front();
  const TypeInfo& info = type_info(got.type);
  const int64_t byte =
      std::mismatch(got.row(row), got.row(row) + bytes, expected.row(row)).first - got.row(row);
  const int64_t column = byte / info.block_bytes * info.block_values;
  const double value = reference::load(got)[row][column].value;
  const double other = reference::load(expected)[row][column].value;
  fail(Status::device_error, "the bits of ", got, " changed ", what, ": ", differing.size(),
       " rows, the first at row ", row, ", column ", column, ": got ", value, ", expected ", other,
       ", difference ", value - other);
}

class Trial {
 public:
  Trial(Problem& problem, Queue queue, std::string& kernels)
      : problem_(problem),
        arrays_(problem.arrays()),
        queue_(queue),
        kernels_(kernels),
        all_{0, problem.tokens()} {
    for (const Array& array : arrays_) placed_.emplace_back(queue, array);
  }

  Verdict check_values() {
    const Operation operation = call(all_);
    const Workspace workspace = workspace_for(operation);
    queue_.device.run(operation, workspace.filled_with_nan());
    outputs_ = collect();
    Verdict verdict = problem_.judge(outputs_);
    if (!verdict.passed) return verdict;
    workspace.check();
    for (size_t i = 0; i < arrays_.size(); ++i) {
      if (!arrays_[i].written)
        require_same_bits(placed_[i].download().view(), arrays_[i].content.view(), "in an input");
    }
    reset();
    queue_.device.run(operation, workspace.at_the_end());
    require_same(collect(), outputs_, all_, "in a second run");
    return verdict;
  }

  void check_threads(const DeviceOpener& open) {
    const DeviceInfo& info = queue_.device.info();
    if (info.threads == 0 || !info.host_memory) return;
    for (const int threads : {1, 2, 3, 7}) {
      const std::unique_ptr<Device> device = open({threads, info.kernel_set});
      const Queue queue{*device, nullptr};
      reset();
      const Operation operation = call(all_);
      const Workspace workspace(queue, device->plan(operation).workspace_bytes);
      device->run(operation, workspace.filled_with_nan());
      device->synchronize(nullptr);
      workspace.check();
      require_same(collect(), outputs_, all_, join_text("on ", threads, " threads"));
    }
  }

  void check_batches() {
    for (const Subset& subset : problem_.subsets) {
      reset();
      Operation operation = call(all_);
      subset.narrow(operation);
      require_same(run_as_placed(operation), outputs_, {subset.first, subset.count},
                   join_text("in a batch of ", subset.count, " from token ", subset.first));
    }
    if (!problem_.subsets.empty()) return;
    for (const int64_t count : {1, 2, 9, 65, 200}) {
      if (count >= all_.count) continue;
      for (const Tokens tokens :
           {Tokens{(all_.count - count) / 3, count}, Tokens{all_.count - count, count}}) {
        require_same(run(tokens), outputs_, tokens,
                     join_text("in a batch of ", count, " from token ", tokens.first));
      }
    }
  }

  void check_isolation() {
    for (const double intruder : {double{NAN}, double{INFINITY}, double{-half_max}}) {
      reset();
      for (size_t i = 0; i < arrays_.size(); ++i) {
        const Array& array = arrays_[i];
        if (!array.per_token || !array.read || !is_float(array.content.view().type)) continue;
        const HostTensor content = HostTensor::copy_of(array.content.view());
        for (int64_t token = 1; token < all_.count; token += 2)
          fill(Tokens{token, 1}.of(content.view()), intruder);
        placed_[i].upload(content);
      }
      const Outputs outputs = run_as_placed(call(all_));
      for (int64_t token = 0; token < all_.count; token += 2) {
        require_same(outputs, outputs_, {token, 1},
                     join_text("in token ", token, " when others held ", intruder));
      }
    }
  }

  // Records all tokens and one token, over one workspace, and replays each after calls of the other size.
  void check_replay() {
    const Tokens one{0, 1};
    const Outputs outputs_of_one = run(one);
    const Operation whole = call(all_);
    const Operation single = call(one);
    const Workspace workspace = workspace_for(whole);
    const Execution execution = workspace.filled_with_nan();
    for (size_t i = 0; i < arrays_.size(); ++i) {
      const Tensor& view = arrays_[i].content.view();
      if (arrays_[i].per_token)
        placed_[i].upload(HostTensor(view.type, std::span(view.shape).first(view.rank)));
    }
    const Replay replay_one = queue_.device.record({&single, 1}, execution);
    const Replay replay_all = queue_.device.record({&whole, 1}, execution);
    replay_one();
    replay_all();
    for (int round = 0; round < 2; ++round) {
      reset();
      replay_all();
      require_same(collect(), outputs_, all_, "in a replay");
      queue_.device.run(whole, execution);
      reset();
      replay_one();
      require_same(collect(), outputs_of_one, all_, "in a replay of one token");
    }
    workspace.check();
  }

 private:
  static void fill(const Tensor& view, double value) {
    Matrix values(view.rows(), view.columns());
    for (int64_t row = 0; row < values.rows(); ++row) std::ranges::fill(values[row], Number{value});
    reference::store(values, view);
  }

  Operation call(Tokens tokens) {
    std::vector<Tensor> views;
    for (size_t i = 0; i < arrays_.size(); ++i) {
      // The whole call takes whole arrays, some of which may have one entry a sequence.
      const bool sliced = arrays_[i].per_token && tokens.count != all_.count;
      views.push_back(sliced ? tokens.of(placed_[i].view()) : placed_[i].view());
    }
    return problem_.bind(views);
  }

  Workspace workspace_for(const Operation& operation) {
    const Plan plan = queue_.device.plan(operation);
    if (join_text(", ", kernels_, ", ").find(join_text(", ", plan.kernel, ", ")) == std::string::npos) {
      kernels_ += join_text(kernels_.empty() ? "" : ", ", plan.kernel);
    }
    return {queue_, plan.workspace_bytes};
  }

  void reset() const {
    for (size_t i = 0; i < arrays_.size(); ++i) {
      if (arrays_[i].per_token || arrays_[i].written) placed_[i].upload(arrays_[i].content);
    }
  }

  Outputs collect() const {
    queue_.device.synchronize(queue_.stream);
    Outputs outputs(arrays_.size());
    for (size_t i = 0; i < arrays_.size(); ++i) {
      if (arrays_[i].written) outputs[i] = placed_[i].download();
    }
    return outputs;
  }

  Outputs run_as_placed(const Operation& operation) {
    const Workspace workspace = workspace_for(operation);
    queue_.device.run(operation, workspace.filled_with_nan());
    Outputs outputs = collect();
    workspace.check();
    return outputs;
  }

  Outputs run(Tokens tokens) {
    reset();
    return run_as_placed(call(tokens));
  }

  void require_same(const Outputs& got, const Outputs& expected, Tokens tokens,
                    const std::string& what) const {
    for (size_t i = 0; i < got.size(); ++i) {
      const auto part = [&](const HostTensor& whole) {
        return arrays_[i].per_token ? tokens.of(whole.view()) : whole.view();
      };
      if (got[i]) require_same_bits(part(got[i]), part(expected[i]), what);
    }
  }

  Problem& problem_;
  const std::vector<Array>& arrays_;
  Queue queue_;
  std::string& kernels_;
  Tokens all_;
  std::vector<PlacedArray> placed_;
  Outputs outputs_;  // of the first run
};

}  // namespace

void run_trial(Problem& problem, Property property, Queue queue, const DeviceOpener& open, Result& result) {
  Trial trial(problem, queue, result.kernel);
  static_cast<Verdict&>(result) = trial.check_values();
  if (!result.passed) return;
  if (property == Property::threads) trial.check_threads(open);
  if (property == Property::batches) trial.check_batches();
  if (property == Property::isolation) trial.check_isolation();
  if (property == Property::replay) trial.check_replay();
}

}  // namespace gatefuse::conformance
