#include "backends/cuda/layers/plan.h"

#include <algorithm>
#include <utility>

#include "backends/cuda/layers/mixers.h"
#include "backends/cuda/layers/products.h"

namespace gatefuse::cuda::layers {

namespace {

// Fewer gain less than the launch costs, which overlaps no other.
constexpr int fewest_layers = 2;

template <class Call>
const Call* call_at(std::span<const Operation> operations, size_t index) {
  return index < operations.size() ? std::get_if<Call>(&operations[index]) : nullptr;
}

bool is_row(const Tensor& tensor) {
  return tensor && tensor.rank == 2 && tensor.shape[0] == 1 && is_plain(tensor);
}

bool suits(const Linear& call) {
  return call.fusion.settled && !call.arithmetic.batch_invariant && is_row(call.x) && is_row(call.out) &&
         is_plain(call.fusion.norm_weight);
}

bool suits(const MoeLayer& layer) {
  const MoeWeights& weights = layer.weights;
  const int64_t experts = weights.router.shape[0];
  const bool routes_simply = experts <= few_experts && experts % 4 == 0 && weights.routing.groups == 1 &&
                             is_float(weights.router.type) && is_plain(weights.routing.bias) &&
                             weights.experts.count() == experts;
  return layer.settled && layer.is_block() && !layer.is_cached() && !layer.cached.only_routes &&
         !layer.chosen_ids && !layer.chosen_weights && !weights.folds && !layer.arithmetic.batch_invariant &&
         is_plain(layer.norm_weight) && weights.experts.first_expert == 0 &&
         (layer.is_dense() || routes_simply);
}

Projection rows_of(const Projection& all, int64_t first, int64_t count) {
  return {all.weight.slice(0, first, count), all.bias ? all.bias.slice(0, first, count) : all.bias,
          all.scale};
}

// Sets an array of the token, and returns whether earlier stages have no other.
bool agree(const int*& array, const Tensor& tensor) {
  const int* own = tensor ? static_cast<const int*>(tensor.data) : nullptr;
  if (array == nullptr) array = own;
  return array == own;
}

// The stages of one mixer or feed-forward block, on their way into a plan.
class Planner {
 public:
  Planner(const Gpu& gpu, const Tensor& x) : blocks_(gpu.multiprocessors), x_{x, take_mail(x.columns())} {}

  // Returns how many operations the block has, or 0 and adds nothing.
  size_t add_block(std::span<const Operation> operations) {
    const Progress before = progress_;
    const size_t stages = plan_.stages.size();
    const auto* layer = call_at<MoeLayer>(operations, 0);
    const auto* activation = call_at<GatedActivation>(operations, 1);
    const size_t count = layer != nullptr        ? add_feed_forward(*layer)
                         : activation != nullptr ? add_adapted_feed_forward(operations)
                                                 : add_mixer(operations);
    if (count == 0) {
      progress_ = before;
      plan_.stages.erase(plan_.stages.begin() + static_cast<ptrdiff_t>(stages), plan_.stages.end());
      plan_.names.resize(stages);
    } else {
      ++(layer != nullptr || activation != nullptr ? feed_forwards_ : mixers_);
      x_.place = plan_.stages.back().product.matrices[0].out;
      plan_.operations += count;
    }
    return count;
  }

  std::optional<Plan> finish(const Gpu& gpu) && {
    if (std::min(mixers_, feed_forwards_) < fewest_layers) return {};
    std::vector<Stage>& stages = plan_.stages;
    stages.back().product.result = static_cast<float*>(x_.row.data);
    int strips = 0;
    int scratch_bytes = static_cast<int>(std::max(sizeof(AttentionScratch), sizeof(DeltaScratch)));
    int partial_words = 0;
    for (const Stage& stage : stages) {
      if (stage.kind == Kind::product) {
        strips = std::max(strips, strips_of(stage.product));
        scratch_bytes = std::max(scratch_bytes, scratch_bytes_of(stage.product));
      } else if (const Attention& own = stage.attention; stage.kind == Kind::attention) {
        const int quads = (own.kv_heads * own.group << own.size_bits) / 4;
        partial_words = std::max(partial_words, quads * own.most_splits * Attention::record_words);
      }
    }
    Arguments& arguments = plan_.arguments;
    arguments.stage_count = static_cast<int>(stages.size());
    arguments.partials = take_mail(partial_words);
    arguments.token = progress_.token;
    // Whole warps finish the strips, two each.
    arguments.scratch_offset =
        static_cast<int>(sizeof(Memory) + sizeof(float) * Block::strip_sums * round_up(strips, 2));
    arguments.ring_offset = round_up(arguments.scratch_offset + scratch_bytes, 128);
    plan_.shared_bytes = static_cast<int>(gpu.shared_bytes);
    arguments.bay_bytes = (plan_.shared_bytes - arguments.ring_offset) / Block::bays / 128 * 128;
    for (Stage& stage : stages) {
      if (stage.kind == Kind::product) cut_parcels(stage.product, arguments.bay_bytes);
    }
    plan_.opening = {nullptr, progress_.mail_words, floats_of(x_.row), static_cast<int>(x_.row.columns())};
    return std::move(plan_);
  }

 private:
  int take_mail(int64_t words) {
    constexpr int line_words = 32;
    return std::exchange(progress_.mail_words,
                         progress_.mail_words + round_up(static_cast<int>(words), line_words));
  }

  Stage& add_stage(Kind kind, const char* name) {
    plan_.names.push_back(name);
    return plan_.stages.emplace_back(Stage{.kind = kind, .product = {}});
  }

  // For the last stage, by the one before it. A recurrent state has a part for each slot.
  void prefetch(std::initializer_list<Tensor> tensors, bool has_slots = false) {
    if (plan_.stages.size() < 2) return;
    Stage& stage = plan_.stages[plan_.stages.size() - 2];
    for (const Tensor& tensor : tensors) {
      if (!tensor || stage.region_count == Stage::most_regions) continue;
      const auto bytes = static_cast<int>((has_slots ? tensor.select(0, 0) : tensor).bytes());
      stage.regions[stage.region_count++] = {static_cast<const char*>(tensor.data), bytes,
                                             has_slots ? bytes : 0};
    }
  }

  // Null if the kernel cannot serve. The results of the matrices follow each other, unless they are combined.
  Product* add_product(const char* name, const ProductShape& shape, int input) {
    const std::optional<Product> product = product_of(shape, blocks_);
    if (!product) return nullptr;
    Product& added = add_stage(Kind::product, name).product = *product;
    added.input.values = input;
    int words = 0;
    for (Matrix& matrix : std::span(added.matrices, added.matrix_count)) {
      matrix.out = progress_.mail_words + (shape.combines ? 0 : words);
      words = shape.combines ? matrix.rows : words + matrix.slots * matrix.rows;
    }
    take_mail(words);
    return &added;
  }

  Product* add_normed(const char* name, const ProductShape& shape, const Tensor& norm_weight, float eps) {
    Product* product = add_product(name, shape, x_.place);
    if (product == nullptr) return nullptr;
    product->input.norm_weight = floats_of(norm_weight);
    product->ending.inverse_columns = 1.0F / static_cast<float>(norm_weight.columns());
    product->ending.eps = eps;
    prefetch({norm_weight});
    return product;
  }

  bool add_residual(const char* name, std::span<const Banks> banks, int top_k, int input, float scale) {
    Product* product = add_product(name, {banks, top_k, true}, input);
    if (product == nullptr) return false;
    product->residual = x_.place;
    product->ending.scale = scale;
    return true;
  }

  // To the last stage. Returns whether the kernel can serve.
  bool add_adapter(const Adapter& adapter) {
    if (!adapter) return true;
    const auto is_dense = [](const Tensor& matrix) { return matrix.strides[0] == matrix.row_bytes(); };
    if (adapter.down.rows() > blocks_ || !is_dense(adapter.down) || !is_dense(adapter.up)) return false;
    plan_.stages.back().product.adapter = {
        static_cast<const uint16_t*>(adapter.down.data), static_cast<const char*>(adapter.up.data),
        static_cast<int>(adapter.up.row_bytes()), static_cast<int>(adapter.down.rows()),
        take_mail(adapter.down.rows())};
    prefetch({adapter.down, adapter.up});
    return true;
  }

  // Whether the first projects the normed x, and the last adds to x.
  bool enclose_block(const Linear* first, const Linear* last) const {
    return first != nullptr && last != nullptr && suits(*first) && suits(*last) &&
           same_view(first->x, x_.row) && first->fusion.norm_weight && !last->fusion.norm_weight &&
           same_view(last->out, x_.row) && same_view(last->fusion.residual, x_.row);
  }

  bool add_output(const char* name, const Linear& call, int input) {
    const Banks output = Banks::of(call.projections().front());
    return add_residual(name, {&output, 1}, 1, input, call.fusion.scale) && add_adapter(call.fusion.adapter);
  }

  // A dense layer with an adapter comes as three operations. Its gate and up may have been joined.
  size_t add_adapted_feed_forward(std::span<const Operation> operations) {
    const auto* first = call_at<Linear>(operations, 0);
    const auto& middle = std::get<GatedActivation>(operations[1]);
    const auto* last = call_at<Linear>(operations, 2);
    if (!enclose_block(first, last)) return 0;
    const int64_t size = middle.out.columns();
    std::array<Projection, 4> sides = first->projections();
    if (!sides[1].weight && first->weight.rows() == 2 * size)
      sides = {rows_of(sides[0], 0, size), rows_of(sides[0], size, size)};
    const Projection& gate = sides[0];
    const Projection& up = sides[1];
    if (!up.weight || gate.weight.rows() != size || up.weight.rows() != size || sides[2].weight ||
        middle.gate_bias || middle.up_bias || middle.out_scale != 1 ||
        !same_view(middle.gate, first->out.slice(1, 0, size)) ||
        !same_view(middle.up, first->out.slice(1, size, size)) || !same_view(middle.out, last->x))
      return 0;
    const Banks gate_up = Banks::of(
        GateUp{gate.weight, up.weight, gate.bias, up.bias, middle.activation, gate.scale, up.scale});
    const Product* product =
        add_normed("gate/up", {{&gate_up, 1}}, first->fusion.norm_weight, first->fusion.eps);
    if (product == nullptr || !add_adapter(first->fusion.adapter)) return 0;
    return add_output("down", *last, product->matrices[0].out) ? 3 : 0;
  }

  size_t add_mixer(std::span<const Operation> operations) {
    const auto* rotation = call_at<QkNormRope>(operations, 1);
    const size_t count = rotation != nullptr ? 4 : 3;
    const auto* first = call_at<Linear>(operations, 0);
    const auto* last = call_at<Linear>(operations, count - 1);
    if (!enclose_block(first, last)) return 0;
    std::vector<Banks> inputs;
    for (const Projection& projection : first->projections()) {
      if (projection.weight) inputs.push_back(Banks::of(projection));
    }
    const Product* product = add_normed(Linear::name, {inputs}, first->fusion.norm_weight, first->fusion.eps);
    if (product == nullptr || !add_adapter(first->fusion.adapter)) return 0;
    const Posted panel{first->out, product->matrices[0].out};
    const Posted mixed{last->x, take_mail(last->x.columns())};
    const bool mixes = rotation != nullptr
                           ? add_attention(*rotation, call_at<CachedAttention>(operations, 2), panel, mixed)
                           : add_delta(call_at<GatedDelta>(operations, 1), panel, mixed);
    return mixes && add_output(Linear::name, *last, mixed.place) ? count : 0;
  }

  bool add_attention(const QkNormRope& rotation, const CachedAttention* call, const Posted& panel,
                     const Posted& mixed) {
    if (call == nullptr) return false;
    const std::optional<Attention> attention = attention_of(rotation, *call, panel, mixed, blocks_);
    TokenArrays& token = progress_.token;
    if (!attention || !agree(token.start, call->query_starts) || !agree(token.length, call->key_lengths) ||
        !agree(token.slot, call->slots) || !agree(token.position, rotation.positions) ||
        !agree(token.written_slot, rotation.slots))
      return false;
    std::construct_at(&add_stage(Kind::attention, CachedAttention::name).attention, *attention);
    prefetch({rotation.q_weight, rotation.k_weight, call->sinks});
    return true;
  }

  bool add_delta(const GatedDelta* call, const Posted& panel, const Posted& mixed) {
    if (call == nullptr) return false;
    const std::optional<Delta> delta = delta_of(*call, panel, mixed, blocks_);
    TokenArrays& token = progress_.token;
    const auto slots = static_cast<int>(call->state.shape[0]);
    if (!delta || !call->sequences.lengths || (token.state_slots != 0 && token.state_slots != slots) ||
        !agree(token.state_length, call->sequences.lengths) ||
        !agree(token.state_slot, call->sequences.slots))
      return false;
    token.state_slots = slots;
    std::construct_at(&add_stage(Kind::delta, GatedDelta::name).delta, *delta);
    const GatedDelta::Fusion& fusion = call->fusion;
    prefetch({fusion.past, call->state}, true);
    prefetch({fusion.convolution, fusion.norm_weight, call->decay_bias, call->decay_scale});
    return true;
  }

  size_t add_feed_forward(const MoeLayer& layer) {
    if (!suits(layer) || !same_view(layer.x, x_.row) || !same_view(layer.out, x_.row)) return 0;
    const MoeWeights& weights = layer.weights;
    std::vector<Banks> gate_up;
    std::vector<Banks> down;
    for (const Experts& experts : {weights.shared_as_experts(), weights.experts}) {
      if (!experts.down) continue;
      gate_up.push_back(Banks::of(experts.gate_up));
      down.push_back(Banks::down_of(experts));
    }
    Product* first = nullptr;
    if (layer.is_dense()) {
      for (Tensor* bank : {&gate_up[0].first, &gate_up[0].up, &down[0].first}) *bank = bank->select(0, 0);
      first = add_normed("gate/up", {gate_up}, layer.norm_weight, layer.eps);
    } else {
      first = add_routed(layer, gate_up);
    }
    if (first == nullptr) return 0;
    for (size_t i = 0; i < down.size(); ++i)
      first->matrices[i].out_scales = floats_of(std::exchange(down[i].first_scale, {}));
    return add_residual("down", down, weights.routing.top_k, first->matrices[0].out, layer.residual_scale)
               ? 1
               : 0;
  }

  // The router, and then gate and up.
  Product* add_routed(const MoeLayer& layer, std::span<const Banks> gate_up) {
    const MoeWeights& weights = layer.weights;
    const Routing& routing = weights.routing;
    std::vector routers{Banks::of(Projection{weights.router, weights.router_bias})};
    if (weights.shared.router) routers.push_back(Banks::of(Projection{weights.shared.router.repeat(0, 1)}));
    const Product* router = add_normed("norm + router", {routers}, layer.norm_weight, layer.eps);
    if (router == nullptr) return nullptr;
    prefetch({weights.router_bias, routing.bias});
    const Ending ending = router->ending;
    const Choice choice{.selection_bias = floats_of(routing.bias),
                        .logits = router->matrices[0].out,
                        .shared_logit = weights.shared.router ? router->matrices[1].out : absent,
                        .experts = router->matrices[0].rows,
                        .top_k = routing.top_k,
                        .score = routing.score,
                        .scale = routing.scale,
                        .normalize = routing.normalize};
    Product* product = add_product("gate/up", {gate_up, routing.top_k}, x_.place);
    if (product == nullptr) return nullptr;
    product->input = {};
    product->ending.inverse_columns = ending.inverse_columns;
    product->ending.eps = ending.eps;
    product->choice = choice;
    product->routes = true;
    return product;
  }

  // What a block that fails has to give back.
  struct Progress {
    int mail_words = 0;
    TokenArrays token{};
  };

  int blocks_;
  Progress progress_;
  Posted x_;
  Plan plan_;
  int mixers_ = 0;
  int feed_forwards_ = 0;
};

}  // namespace

std::optional<Plan> plan_layers(const Gpu& gpu, std::span<const Operation> operations) {
  const auto* linear = call_at<Linear>(operations, 0);
  const auto* layer = call_at<MoeLayer>(operations, 0);
  const Tensor x = linear != nullptr ? linear->x : layer != nullptr ? layer->x : Tensor{};
  if (!gpu.warpgroups || gpu.preference != Preference::none || !is_row(x)) return {};
  Planner planner(gpu, x);
  while (const size_t count = planner.add_block(operations)) operations = operations.subspan(count);
  return std::move(planner).finish(gpu);
}

}  // namespace gatefuse::cuda::layers
