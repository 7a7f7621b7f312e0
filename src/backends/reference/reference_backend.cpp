// The definitions as a device. Unlike the others, it takes its working memory from the heap.
#include "backends/reference/reference_backend.h"

#include "backends/reference/operators.h"

namespace gatefuse::reference {
namespace {

template <class Call>
void compute(const Call& call) {
  store(evaluate(call), call.out);
}

void compute(const Route& call) {
  const Choice choice = evaluate(call);
  store(choice.ids, call.ids);
  store(choice.weights, call.weights);
}

void compute(const MoeLayer& call) {
  const RoutedTokens tokens = route_tokens(call);
  if (!call.cached.only_routes) store(evaluate(call, tokens), call.out);
  store(tokens.choice.ids, call.chosen_ids);
  store(tokens.choice.weights, call.chosen_weights);
}

void store_normed(const auto& call) {
  const NormedRows rows = evaluate(call);
  if (call.y) store(rows.x, call.x);
  store(rows.out, call.out);
}
void compute(const ResidualNorm& call) { store_normed(call); }
void compute(const StreamNorm& call) { store_normed(call); }

void compute(const SelectBlocks& call) { store(evaluate(call), call.blocks); }

void compute(const QkNormRope& call) {
  const auto [q, k, v] = evaluate(call);
  store(q, call.q);
  store(k, call.k);
  if (call.changes_v()) store(v, call.v);
}

void compute(const SplitQkv& call) { perform(call); }
void compute(const KvAppend& call) { perform(call); }
void compute(const Sample& call) { perform(call); }
void compute(const AcceptDrafts& call) { perform(call); }

void store_advanced(const auto& call) {
  const Advanced result = evaluate(call);
  store(result.out, call.out);
  store(result.state, call.state);
}
void compute(const CausalConv& call) { store_advanced(call); }
void compute(const GatedDelta& call) { store_advanced(call); }

class ReferenceDevice final : public Device {
 public:
  explicit ReferenceDevice(const DeviceOptions& options) { apply_options(info_, options); }

  const DeviceInfo& info() const override { return info_; }

 protected:
  Plan plan_checked(const Operation& /*operation*/) const override { return {0, "float64"}; }

  void run_checked(const Operation& operation, const Execution& /*execution*/) override {
    std::visit([](const auto& call) { compute(call); }, operation);
  }

 private:
  DeviceInfo info_{.name = "reference",
                   .description = "plain float64 on one core, for checking",
                   .threads = 1,
                   .kernel_sets = {"float64"}};
};

}  // namespace

Backend backend() {
  return {"reference",
          [] {
            return Census{1, ""};
          },
          [](int /*index*/, const DeviceOptions& options) -> std::unique_ptr<Device> {
            return std::make_unique<ReferenceDevice>(options);
          }};
}

}  // namespace gatefuse::reference
