#include "blocks/streams.h"

#include <climits>

#include "blocks/projections.h"

namespace gatefuse::blocks {
namespace {

// [low rank | the logits of the shares]. Newer converters join the two.
weights::Projections read_down(Layer& layer, const Streams& streams, const std::string& name, int64_t rank,
                               bool has_shares) {
  const auto read = [&](const char* suffix, int64_t rows) {
    return layer.projection(name + suffix, rows, streams.width());
  };
  if (!has_shares) return {read("_down", rank)};
  if (layer.reader.has(name + "_down_inject.weight")) return {read("_down_inject", rank + streams.count())};
  return {read("_down", rank), read("_inject", streams.count())};
}

// The mean of the normalized streams, each value under a gate that a network of low rank finds from them all.
class GatedMean {
 public:
  GatedMean(Layer& layer, const Streams& streams, const std::string& name, bool has_shares)
      : streams_(streams),
        rank_(layer.reader.integer("hyper_connection.low_rank", 1, INT16_MAX)),
        down_(layer, read_down(layer, streams, name, rank_, has_shares)),
        up_(layer, {layer.projection(name + "_up", streams.width(), rank_)}),
        ones_(layer.weights.add_constant(1, streams.count())) {}

  // Gives the logits of the shares.
  Tensor emit(const Pass& pass, const Tensor& x, const Tensor& mean) const {
    const int64_t tokens = x.shape[0];
    const Tensor normalized = streams_.normalized(x);
    const Tensor panel = down_.emit(pass, normalized);
    const program::Program::Scope scope(pass.program);
    const auto gate = [&](const Tensor& logits, const Tensor& values, const Tensor& out) {
      pass.program.add(
          GatedActivation{.gate = logits, .up = values, .out = out, .activation = {ActivationKind::glu}});
    };
    const Tensor low = panel.slice(1, 0, rank_);
    const Tensor activated = pass.program.value(tokens, rank_);
    gate(low, low, activated);  // SiLU
    const Tensor gated = up_.emit(pass, activated);
    gate(gated, normalized, gated);
    pass.program.add(Combine{
        .slots = streams_.apart(gated), .weights = pass.weights[ones_].repeat(0, tokens), .out = mean});
    return panel.slice(1, rank_, panel.columns() - rank_);
  }

 private:
  Streams streams_;
  int64_t rank_;
  InputProjections down_;
  InputProjections up_;
  weights::Id<Tensor> ones_;
};

class Start final : public Block {
 public:
  Start(const Streams& streams, weights::Id<Tensor> next_norm, bool spreads)
      : streams_(streams), next_norm_(next_norm), spreads_(spreads) {}

  void emit(const Pass& pass, const Tensor& x) const override {
    if (spreads_) {
      // The normalized streams cannot take the plain part's place while that is read.
      const Tensor unused = pass.program.value(x.shape[0], streams_.width());
      StreamNorm spread = streams_.norm(pass, streams_.raw(x), next_norm_, unused);
      spread.y = streams_.plain(x);
      spread.overwrite = true;
      pass.program.add(spread);
    }
    pass.program.add(streams_.hand_on(pass, x, next_norm_));
  }
  bool has_state() const override { return false; }

 private:
  Streams streams_;
  weights::Id<Tensor> next_norm_;
  bool spreads_;
};

class Connection final : public Block {
 public:
  Connection(Layer& layer, const Streams& streams, const std::string& name, BlockPointer inner,
             weights::Id<Tensor> next_norm)
      : streams_(streams),
        mean_(layer, streams, name, true),
        inner_(std::move(inner)),
        next_norm_(next_norm) {}

  void emit(const Pass& pass, const Tensor& x) const override {
    StreamNorm call = streams_.hand_on(pass, x, next_norm_);
    call.y = pass.program.value(x.shape[0], call.x.columns());
    call.gate = mean_.emit(pass, x, call.y);
    call.y_scale = 2;  // so a logit of 0 gives the usual residual
    inner_->emit(pass, call.y);
    pass.program.add(call);
  }
  bool has_state() const override { return inner_->has_state(); }

 private:
  Streams streams_;
  GatedMean mean_;
  BlockPointer inner_;
  weights::Id<Tensor> next_norm_;
};

class Merge final : public Block {
 public:
  Merge(Layer& whole, const Streams& streams, const std::string& name)
      : streams_(streams), mean_(whole, streams, name, false) {}

  void emit(const Pass& pass, const Tensor& x) const override { mean_.emit(pass, x, streams_.plain(x)); }
  bool has_state() const override { return false; }

 private:
  Streams streams_;
  GatedMean mean_;
};

}  // namespace

Streams::Streams(const Layer& whole)
    : count_(whole.reader.integer("hyper_connection.count", 2, max_top_k)),
      hidden_(whole.hidden_size),
      eps_(whole.eps) {}

weights::Id<Tensor> Streams::read_norm(Layer& layer, const std::string& name) const {
  return layer.floats(name + ".weight", {width()});
}

Tensor Streams::apart(const Tensor& rows) const { return heads_in(rows, 0, count_, hidden_); }

StreamNorm Streams::norm(const Pass& pass, const Tensor& rows, weights::Id<Tensor> weight,
                         const Tensor& out) const {
  const Tensor& stored = pass.weights[weight];
  return {.x = apart(rows),
          .weight = Tensor::dense(stored.data, stored.type, {count_, hidden_}),
          .out = apart(out),
          .eps = eps_};
}

StreamNorm Streams::hand_on(const Pass& pass, const Tensor& x, weights::Id<Tensor> next_norm) const {
  StreamNorm call = norm(pass, raw(x), next_norm, normalized(x));
  call.out_scale = 1 / static_cast<float>(count_);
  return call;
}

BlockPointer spread_streams(const Streams& streams, weights::Id<Tensor> next_norm) {
  return std::make_shared<Start>(streams, next_norm, true);
}

BlockPointer normalize_streams(const Streams& streams, weights::Id<Tensor> next_norm) {
  return std::make_shared<Start>(streams, next_norm, false);
}

BlockPointer connect_streams(Layer& layer, const Streams& streams, const std::string& name,
                             BlockPointer inner, weights::Id<Tensor> next_norm) {
  return std::make_shared<Connection>(layer, streams, name, std::move(inner), next_norm);
}

BlockPointer merge_streams(Layer& whole, const Streams& streams, const std::string& name) {
  return std::make_shared<Merge>(whole, streams, name);
}

}  // namespace gatefuse::blocks
