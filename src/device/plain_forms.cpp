#include "device/plain_forms.h"

#include "device/arena.h"

namespace gatefuse {
namespace {

// A plain form takes all of its temporaries, and then adds its steps.
class Steps {
 public:
  Steps(const Execution& execution, const StepVisitor& visit)
      : execution_(execution), visit_(visit), arena_(execution.workspace) {}

  Tensor temporary(std::initializer_list<int64_t> shape) { return arena_.take(Type::f32, shape); }
  size_t temporary_bytes() const { return arena_.bytes(); }

  template <class Call>
  void add(const Call& step) const {
    Checker checker(Call::name, Scrutiny::shapes);
    step.check(checker);
    if (!checker.writes_anything()) return;
    Execution rest = execution_;
    if (rest.workspace != nullptr) {
      rest.workspace = static_cast<std::byte*>(rest.workspace) + temporary_bytes();
      rest.workspace_bytes -= temporary_bytes();
    }
    visit_(step, rest);
  }

 private:
  const Execution& execution_;
  const StepVisitor& visit_;
  Arena arena_;
};

// These take a view [T, heads, size].
bool heads_are_joined(const Tensor& heads) { return heads.strides[1] == heads.row_bytes(); }
bool is_dense(const Tensor& heads) {
  return heads_are_joined(heads) && heads.strides[0] == heads.shape[1] * heads.row_bytes();
}
Tensor joined(const Tensor& heads) {
  Tensor rows = heads.select(1, 0);
  rows.shape[1] *= heads.shape[1];
  return rows;
}

// The heads of `like`, from a column of dense rows on.
Tensor heads_in(const Tensor& rows, int64_t first, const Tensor& like) {
  Tensor heads = rows.slice(1, first, like.columns()).repeat(1, like.shape[1]);
  heads.strides[1] = heads.row_bytes();
  return heads;
}

void add_gating(const Steps& steps, ActivationKind kind, const Tensor& gate, const Tensor& up,
                const Tensor& out) {
  if (heads_are_joined(gate) && heads_are_joined(up) && heads_are_joined(out)) {
    steps.add(
        GatedActivation{.gate = joined(gate), .up = joined(up), .out = joined(out), .activation = {kind}});
  } else {
    steps.add(GatedActivation{.gate = gate, .up = up, .out = out, .activation = {kind}});
  }
}

// The residual stays: it is the epilogue of every back end's matmul.
void add_plain_form(Steps& steps, const Linear& call) {
  const Linear::Fusion& fusion = call.fusion;
  Tensor x = call.x;
  if (fusion.norm_weight) {
    x = steps.temporary({call.x.shape[0], call.x.columns()});
    steps.add(ResidualNorm{.x = call.x, .out = x, .weight = fusion.norm_weight, .eps = fusion.eps});
  }
  int64_t first = 0;
  for (const Projection& projection : call.projections()) {
    if (!projection.weight) continue;
    const int64_t rows = projection.weight.shape[0];
    steps.add(linear_of(x, projection, call.out.slice(1, first, rows), call.arithmetic));
    first += rows;
  }
}

void add_plain_form(Steps& steps, const QkNormRope& call) {
  QkNormRope rotation = call;
  rotation.k_cache = rotation.v_cache = rotation.slots = rotation.page_table = {};
  steps.add(rotation);
  steps.add(
      KvAppend{call.k_cache, call.v_cache, call.k, call.v, call.slots, call.positions, call.page_table});
}

void add_plain_form(Steps& steps, const CachedAttention& call) {
  CachedAttention attention = call;
  attention.gate = {};
  steps.add(attention);
  add_gating(steps, ActivationKind::glu, call.gate, call.out, call.out);
}

// Heads that follow each other in memory, as those of one panel do, share a step.
void add_convolution(const Steps& steps, const GatedDelta& call, const Tensor& out) {
  Tensor run;
  int64_t first = 0;
  const auto finish_run = [&] {
    const int64_t count = run.columns();
    steps.add(CausalConv{run, call.fusion.convolution.slice(0, first, count),
                         call.fusion.past.slice(2, first, count), call.sequences, out.slice(1, first, count),
                         true});
    first += count;
  };
  const auto append = [&](const Tensor& columns) {
    if (run && columns.strides[0] == run.strides[0] && columns.data == run.slice(1, run.columns(), 0).data) {
      run.shape[1] += columns.columns();
      return;
    }
    if (run) finish_run();
    run = columns;
  };
  for (const Tensor* heads : {&call.q, &call.k, &call.v}) {
    for (int64_t head = 0; head < heads->shape[1]; ++head) append(heads->select(1, head));
  }
  finish_run();
}

void add_plain_form(Steps& steps, const GatedDelta& call) {
  const int64_t tokens = call.v.shape[0];
  const int64_t heads = call.v.shape[1];
  const int64_t size = call.v.columns();
  const int64_t keys = call.q.shape[1] * call.q.columns();
  const Tensor convolved = steps.temporary({tokens, call.channels()});
  GatedDelta rule = call;
  rule.fusion = {};
  rule.q = heads_in(convolved, 0, call.q);
  rule.k = heads_in(convolved, keys, call.k);
  rule.v = heads_in(convolved, 2 * keys, call.v);
  // The norm takes the heads of all tokens as the rows of one matrix.
  if (!is_dense(call.out)) rule.out = steps.temporary({tokens, heads, size});
  const Tensor rows = Tensor::dense(rule.out.data, Type::f32, {tokens * heads, size});

  add_convolution(steps, call, convolved);
  steps.add(rule);
  steps.add(ResidualNorm{.x = rows, .out = rows, .weight = call.fusion.norm_weight, .eps = call.eps});
  add_gating(steps, ActivationKind::swiglu, call.fusion.gate, rule.out, call.out);
}

bool takes_plain_form(const DeviceInfo& device, const Operation& operation) {
  if (const auto* call = std::get_if<Linear>(&operation))
    return call->is_fused() && !call->fusion.residual && !device.fuses;
  if (const auto* call = std::get_if<QkNormRope>(&operation)) return call->is_fused() && !device.fuses;
  if (const auto* call = std::get_if<CachedAttention>(&operation))
    return call->is_fused() && !device.fuses_gates;
  // The fused kernels round a prompt in another way than single tokens.
  if (const auto* call = std::get_if<GatedDelta>(&operation))
    return call->is_fused() && (!device.fuses_delta || !call->fusion.counters || call->batch_invariant);
  return false;
}

}  // namespace

size_t for_each_step(const DeviceInfo& device, const Operation& operation, const Execution& execution,
                     const StepVisitor& visit) {
  if (!takes_plain_form(device, operation)) {
    visit(operation, execution);
    return 0;
  }
  Steps steps(execution, visit);
  std::visit(
      [&](const auto& call) {
        if constexpr (requires { call.is_fused(); }) add_plain_form(steps, call);
      },
      operation);
  return steps.temporary_bytes();
}

}  // namespace gatefuse
