#include "device/plain_forms.h"

#include "device/arena.h"

namespace gatefuse {
namespace {

// A plain form takes all of its temporaries, and then adds its steps.
class Steps {
 public:
  Steps(const DeviceInfo& device, const Execution& execution, const StepVisitor& visit)
      : device_(device), execution_(execution), visit_(visit), arena_(execution.workspace) {}

  const DeviceInfo& device() const { return device_; }
  Tensor temporary(std::initializer_list<int64_t> shape, Type type = Type::f32) {
    return arena_.take(type, shape);
  }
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
  const DeviceInfo& device_;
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

void add_projections(const Steps& steps, const Linear& call, const Tensor& x) {
  int64_t first = 0;
  for (const Projection& projection : call.projections()) {
    if (!projection.weight) continue;
    const int64_t rows = projection.weight.shape[0];
    steps.add(linear_of(x, projection, call.out.slice(1, first, rows), call.arithmetic,
                        {.residual = call.fusion.residual, .scale = call.fusion.scale}));
    first += rows;
  }
}

// The residual stays: it is the epilogue of every back end's matmul.
void add_plain_form(Steps& steps, const Linear& call) {
  const Linear::Fusion& fusion = call.fusion;
  const Adapter& adapter = fusion.adapter;
  const bool fuses = steps.device().fuses;
  const Tensor inner = adapter ? steps.temporary({call.x.shape[0], adapter.down.shape[0]}) : Tensor{};
  Tensor x = call.x;
  if (fusion.norm_weight && !fuses) {
    x = steps.temporary({call.x.shape[0], call.x.columns()});
    steps.add(ResidualNorm{.x = call.x, .out = x, .weight = fusion.norm_weight, .eps = fusion.eps});
  }
  if (fuses) {
    Linear main = call;
    main.fusion.adapter = {};
    steps.add(main);
  } else {
    add_projections(steps, call, x);
  }
  if (!adapter) return;
  steps.add(linear_of(
      x, {adapter.down}, inner, call.arithmetic,
      {.norm_weight = fuses ? fusion.norm_weight : Tensor{}, .eps = fusion.eps, .settled = fusion.settled}));
  steps.add(linear_of(
      inner, {adapter.up}, call.out, call.arithmetic,
      {.residual = call.out, .scale = fusion.residual ? fusion.scale : 1, .settled = fusion.settled}));
}

void add_plain_form(Steps& steps, const ResidualNorm& call) {
  const ResidualNorm::Fusion& fusion = call.fusion;
  const int64_t tokens = call.x.shape[0];
  const Tensor branch = steps.temporary({tokens, call.x.columns()});
  const Tensor first = fusion.other ? steps.temporary({tokens, call.x.columns()}) : Tensor{};
  ResidualNorm norm{
      .x = call.y, .out = branch, .weight = fusion.y_weight, .eps = call.eps, .out_scale = fusion.y_scale};
  if (fusion.other) {
    steps.add(ResidualNorm{.x = call.y, .out = first, .weight = fusion.y_weight, .eps = call.eps});
    steps.add(ResidualNorm{.x = fusion.other, .out = branch, .weight = fusion.other_weight, .eps = call.eps});
    norm.x = first;
    norm.y = branch;
    norm.weight = fusion.sum_weight;
  }
  steps.add(norm);
  if (!fusion.x_scale) return steps.add(ResidualNorm{.x = call.x, .y = branch});
  steps.add(ResidualNorm{.x = branch, .y = call.x});
  steps.add(
      Combine{.slots = branch.repeat(1, 1), .weights = fusion.x_scale.repeat(0, tokens), .out = call.x});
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
  add_gating(steps, call.fusion.logistic_gate ? ActivationKind::glu : ActivationKind::swiglu,
             call.fusion.gate, rule.out, call.out);
}

void add_fold(const Steps& steps, const Fold& fold, const Tensor& x, const Tensor& out) {
  if (fold) steps.add(Hadamard{x, fold.signs, out, fold.block_size});
}

struct DenseExpert {
  Projection gate, up, down;
  Fold down_fold;
};

// out = residual + expert(x), through a panel [T, 2 ffn].
void add_dense_expert(Steps& steps, const MoeLayer& call, const DenseExpert& expert, const Tensor& x,
                      const Tensor& panel, const Tensor& out, const Tensor& residual) {
  const Linear pair =
      linear_of(x, expert.gate, panel, call.arithmetic, {.settled = call.settled, .others = {expert.up}});
  add_plain_form(steps, pair);
  const int64_t ffn = panel.columns() / 2;
  const Tensor gate = panel.slice(1, 0, ffn);
  steps.add(GatedActivation{.gate = gate,
                            .up = panel.slice(1, ffn, ffn),
                            .out = gate,
                            .activation = call.weights.experts.gate_up.activation});
  add_fold(steps, expert.down_fold, gate, gate);
  steps.add(
      linear_of(gate, expert.down, out, call.arithmetic, {.residual = residual, .settled = call.settled}));
}

void add_folded_dense(Steps& steps, const MoeLayer& call) {
  const Experts& experts = call.weights.experts;
  const GateUp& pair = experts.gate_up;
  const auto only = [](const Tensor& bank, const Tensor& bias, const Tensor& scale) {
    return Projection{bank.select(0, 0), bias ? bias.select(0, 0) : bias, scale};
  };
  const Tensor input = steps.temporary({call.x.shape[0], experts.hidden_size()});
  const Tensor panel = steps.temporary({call.x.shape[0], 2 * experts.ffn_size()});
  steps.add(ResidualNorm{.x = call.x, .out = input, .weight = call.norm_weight, .eps = call.eps});
  add_fold(steps, call.weights.folds.gate_up, input, input);
  add_dense_expert(
      steps, call,
      {only(pair.gate, pair.gate_bias, pair.gate_scale), only(pair.up, pair.up_bias, pair.up_scale),
       only(experts.down, experts.down_bias, experts.down_scale), call.weights.folds.down},
      input, panel, call.out, call.x);
}

void add_folded_experts(Steps& steps, const MoeLayer& call) {
  const MoeWeights& weights = call.weights;
  const Experts& experts = weights.experts;
  const SharedExpert& shared = weights.shared;
  const MoeFolds& folds = weights.folds;
  const int64_t tokens = call.x.shape[0];
  const int64_t hidden = experts.hidden_size();
  const int64_t top_k = weights.routing.top_k;
  const Tensor normed = steps.temporary({tokens, hidden});
  const Tensor transformed = steps.temporary({tokens, hidden});
  const Tensor logits = steps.temporary({tokens, weights.router.shape[0]});
  const Route route{logits, weights.routing, steps.temporary({tokens, top_k}, Type::i32),
                    steps.temporary({tokens, top_k})};
  const Tensor inner = steps.temporary({tokens, top_k, experts.ffn_size()});
  const Tensor shared_panel = steps.temporary({tokens, 2 * shared.gate.shape[0]});
  Combine mix{.slots = steps.temporary({tokens, top_k, hidden}), .weights = route.weights, .out = normed};
  if (shared.gate) mix.shared = steps.temporary({tokens, hidden});
  if (shared.router) mix.shared_gate = steps.temporary({tokens});

  const Arithmetic routing{Precision::exact, call.arithmetic.batch_invariant};
  steps.add(ResidualNorm{.x = call.x, .out = normed, .weight = call.norm_weight, .eps = call.eps});
  steps.add(Linear{normed, weights.router, weights.router_bias, logits, routing});
  steps.add(route);
  add_fold(steps, folds.gate_up ? folds.gate_up : folds.shared_gate_up, normed, transformed);
  steps.add(
      ExpertGateUp{folds.gate_up ? transformed : normed, experts.gate_up, route.ids, inner, call.arithmetic});
  const Tensor inner_rows = Tensor::dense(inner.data, inner.type, {tokens * top_k, inner.columns()});
  add_fold(steps, folds.down, inner_rows, inner_rows);
  steps.add(ExpertMatmul{inner, experts.down, route.ids, experts.down_bias, mix.slots, call.arithmetic,
                         experts.down_scale});
  if (shared.gate) {
    add_dense_expert(steps, call,
                     {{shared.gate, {}, shared.gate_scale},
                      {shared.up, {}, shared.up_scale},
                      {shared.down, {}, shared.down_scale},
                      folds.shared_down},
                     folds.shared_gate_up ? transformed : normed, shared_panel, mix.shared, {});
  }
  if (shared.router) {
    const Tensor column = Tensor::dense(mix.shared_gate.data, Type::f32, {tokens, 1});
    steps.add(Linear{normed, shared.router.repeat(0, 1), {}, column, routing});
  }
  steps.add(mix);
  steps.add(ResidualNorm{.x = call.out, .y = mix.out});
}

// No back end has the transforms inside its own layer.
void add_plain_form(Steps& steps, const MoeLayer& call) {
  if (call.is_dense()) return add_folded_dense(steps, call);
  add_folded_experts(steps, call);
}

bool takes_plain_form(const DeviceInfo& device, const Operation& operation) {
  if (const auto* call = std::get_if<Linear>(&operation)) {
    if (const Adapter& adapter = call->fusion.adapter)
      return !device.fuses_adapters || call->arithmetic.batch_invariant ||
             !adapter.is_small(call->x.shape[0]);
    return call->is_fused() && !call->fusion.residual && !device.fuses;
  }
  if (const auto* call = std::get_if<ResidualNorm>(&operation))
    return call->is_fused() && (!device.fuses || call->x.columns() > ResidualNorm::Fusion::longest_row);
  if (const auto* call = std::get_if<QkNormRope>(&operation)) return call->is_fused() && !device.fuses;
  if (const auto* call = std::get_if<CachedAttention>(&operation))
    return call->is_fused() && !device.fuses_gates;
  // The fused kernels round a prompt in another way than single tokens. Those for unusual sizes work on
  // chunks, and never have the state after each token.
  if (const auto* call = std::get_if<GatedDelta>(&operation)) {
    return call->is_fused() && (!device.fuses_delta || !call->fusion.counters || call->batch_invariant ||
                                (call->sequences.token_slots && !call->has_usual_sizes()));
  }
  if (const auto* call = std::get_if<MoeLayer>(&operation)) return static_cast<bool>(call->weights.folds);
  return false;
}

}  // namespace

size_t for_each_step(const DeviceInfo& device, const Operation& operation, const Execution& execution,
                     const StepVisitor& visit) {
  if (!takes_plain_form(device, operation)) {
    visit(operation, execution);
    return 0;
  }
  Steps steps(device, execution, visit);
  std::visit(
      [&](const auto& call) {
        if constexpr (requires { add_plain_form(steps, call); }) add_plain_form(steps, call);
      },
      operation);
  return steps.temporary_bytes();
}

}  // namespace gatefuse
