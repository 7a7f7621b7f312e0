#include "blocks/join.h"

namespace gatefuse::blocks {
namespace {

class Matrix {
 public:
  Matrix(Layer& layer, const char* name, int64_t rows, int64_t columns)
      : projection_(layer.weights.add(weights::Projections{layer.projection(name, rows, columns)})),
        transform_(layer.folding.before(layer.weights[projection_].front().weight)) {}

  void emit(const Pass& pass, const Tensor& x, const Tensor& out) const {
    transform_.emit(pass,
                    linear_of(x, pass.weights[projection_].front(), out, pass.arithmetic, {.settled = true}));
  }

 private:
  weights::Id<weights::Projections> projection_;
  Transform transform_;
};

Tensor part_of(const Tensor& rows, int64_t index, int64_t size) {
  return rows.slice(rows.rank - 1, index * size, size);
}

class Join final : public Block {
 public:
  Join(Layer& layer, const Embedding& embedding, int64_t streams)
      : embedding_(embedding),
        hidden_(layer.hidden_size),
        streams_(streams),
        eps_(layer.eps),
        embedding_norm_(layer.floats("nextn.enorm.weight", {hidden_})),
        source_norm_(layer.floats("nextn.hnorm.weight", {std::max<int64_t>(streams, 1) * hidden_})),
        projection_(layer, "nextn.eh_proj", hidden_, 2 * hidden_) {}

  void emit(const Pass& pass, const Tensor& x) const override {
    const auto normalize = [&](const Tensor& rows, const Tensor& weight, const Tensor& out) {
      pass.program.add(ResidualNorm{.x = rows, .out = out, .weight = weight, .eps = eps_});
    };
    const Tensor both = pass.program.value(x.shape[0], 2 * hidden_);
    const Tensor temporary = pass.program.value(x.shape[0], hidden_);
    embedding_.emit(pass, temporary);
    normalize(temporary, pass.weights[embedding_norm_], part_of(both, 0, hidden_));
    for (int64_t stream = 0; stream < std::max<int64_t>(streams_, 1); ++stream) {
      const int64_t place = streams_ + stream;
      Tensor source = part_of(pass.source.rows, place, hidden_);
      // The head was trained on what the logits are made from, which is past the final norm.
      if (const Tensor& final_norm = pass.weights[pass.source.norm])
        normalize(std::exchange(source, temporary), final_norm, temporary);
      normalize(source, part_of(pass.weights[source_norm_], stream, hidden_), part_of(both, 1, hidden_));
      projection_.emit(pass, both, part_of(x, place, hidden_));
    }
  }

  bool has_state() const override { return false; }

 private:
  Embedding embedding_;
  int64_t hidden_;
  int64_t streams_;
  float eps_;
  weights::Id<Tensor> embedding_norm_;
  weights::Id<Tensor> source_norm_;
  Matrix projection_;
};

class NarrowingJoin final : public Block {
 public:
  NarrowingJoin(Layer& whole, const Embedding& embedding)
      : embedding_(embedding),
        wide_(whole.weights[embedding.table].columns()),
        eps_(whole.eps),
        narrowing_(whole, "nextn.pre_projection", whole.hidden_size, 2 * wide_),
        widening_(whole, "nextn.post_projection", wide_, whole.hidden_size) {}

  void emit(const Pass& pass, const Tensor& x) const override {
    const Pass::Source& source = pass.source;
    const Tensor both = pass.program.value(x.shape[0], 2 * wide_);
    embedding_.emit(pass, part_of(both, 0, wide_));
    const Tensor normalized =
        source.is_own ? pass.program.value(x.shape[0], x.columns()) : part_of(both, 1, wide_);
    pass.program.add(
        ResidualNorm{.x = source.rows, .out = normalized, .weight = pass.weights[source.norm], .eps = eps_});
    if (source.is_own) widening_.emit(pass, normalized, part_of(both, 1, wide_));
    narrowing_.emit(pass, both, x);
  }

  bool has_state() const override { return false; }

 private:
  Embedding embedding_;
  int64_t wide_;
  float eps_;
  Matrix narrowing_;
  Matrix widening_;
};

}  // namespace

BlockPointer join(Layer& layer, const Embedding& embedding, int64_t streams) {
  return std::make_shared<Join>(layer, embedding, streams);
}

BlockPointer narrowing_join(Layer& whole, const Embedding& embedding) {
  return std::make_shared<NarrowingJoin>(whole, embedding);
}

}  // namespace gatefuse::blocks
