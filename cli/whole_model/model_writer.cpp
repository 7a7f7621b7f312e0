#include "whole_model/model_writer.h"

#include <cmath>
#include <map>

#include "base/error.h"
#include "progress.h"
#include "synthetic/weights.h"
#include "whole_model/walk.h"

namespace gatefuse::cli {

// Draws runs of rows from small pools, which is much quicker than making every block.
class ModelWriter::RowSource {
 public:
  void produce(Type type, int64_t rows, int64_t columns, float deviation, const gguf::Sink& sink) {
    constexpr int64_t pool_rows = 4096;
    constexpr int64_t run_rows = 256;
    HostTensor& pool = pools_[{type, columns, deviation}];
    if (!pool) pool = synthetic::weights(type, {pool_rows, columns}, random_, deviation);
    const int64_t block_bytes = type_info(type).block_bytes;
    const int64_t row_bytes = pool.view().row_bytes();
    for (int64_t first = 0; first < rows; first += run_rows) {
      const int64_t start = random_.below((pool_rows - run_rows) * row_bytes / block_bytes) * block_bytes;
      sink({pool.data() + start, static_cast<size_t>(std::min(run_rows, rows - first) * row_bytes)});
    }
  }

 private:
  std::map<std::tuple<Type, int64_t, float>, HostTensor> pools_;
  synthetic::Random random_{1};
};

ModelWriter::ModelWriter(gguf::Writer& file, const ModelShape& shape, int64_t layers, bool drafts)
    : file_(file), shape_(shape), layers_(layers), drafts_(drafts), source_(std::make_shared<RowSource>()) {}

void ModelWriter::set(const char* key, gguf::OwnedValue value) {
  file_.set(join_text(shape_.architecture, ".", key), std::move(value));
}

void ModelWriter::set_sizes(std::initializer_list<std::pair<const char*, int64_t>> sizes) {
  for (const auto& [key, size] : sizes) set(key, static_cast<uint32_t>(size));
}

void ModelWriter::ends() {
  const Type type = shape_.type_of("token_embd", 0);
  const int64_t hidden = shape_.hidden;
  const int64_t other_rows = shape_.vocabulary - walk_rows;
  file_.add_tensor("token_embd.weight", type, std::array{shape_.vocabulary, hidden},
                   [=, source = source_](const gguf::Sink& sink) {
                     write_walk(type, hidden, sink);
                     source->produce(type, other_rows, hidden, walk_deviation, sink);
                   });
  // Either way, the logits have a deviation of about 1.
  if (shape_.tied_head)
    return norm("output_norm", hidden, 1 / (walk_deviation * std::sqrt(static_cast<float>(hidden))));
  if (shape_.has_output_norm) norm("output_norm", hidden);
  matrix("output", {shape_.vocabulary, hidden});
}

void ModelWriter::each_layer(const std::function<void(int64_t layer)>& write) {
  for (layer_ = 0; layer_ < layers_ + (drafts_ ? 1 : 0); ++layer_) {
    prefix_ = join_text("blk.", layer_, ".");
    write(layer_);
  }
  if (drafts_) {
    matrix("nextn.eh_proj", {hidden(), 2 * hidden()}, walk_deviation);
    for (const char* name : {"nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"}) norm(name, hidden());
  }
  prefix_.clear();
}

void ModelWriter::matrix(const std::string& name, const Sizes& sizes, float gain) {
  const Tensor view = Tensor::dense(nullptr, shape_.type_of(name, layer_), sizes);
  const float deviation = gain / std::sqrt(static_cast<float>(view.columns()));
  file_.add_tensor(prefix_ + name + ".weight", view.type, sizes,
                   [=, source = source_, layer = layer_, layers = layers_ + 1](const gguf::Sink& sink) {
                     show_progress("generating the model", layer, layers);
                     source->produce(view.type, view.rows(), view.columns(), deviation, sink);
                   });
}

void ModelWriter::norm(const std::string& name, int64_t size, float weight) {
  floats(name + ".weight", {size}, weight, 0);
}

void ModelWriter::floats(const std::string& whole_name, const Sizes& sizes, float mean, float deviation) {
  const HostTensor values(Type::f32, sizes);
  synthetic::fill_gaussian(values.view(), random_, deviation, mean);
  file_.add_tensor(prefix_ + whole_name, Type::f32, sizes, [values](const gguf::Sink& sink) {
    sink({values.data(), values.bytes()});
  });
}

void ModelWriter::dense(int64_t size, const std::string& suffix) {
  matrix("ffn_gate" + suffix, {size, hidden()});
  matrix("ffn_up" + suffix, {size, hidden()});
  matrix("ffn_down" + suffix, {hidden(), size}, output_gain);
}

void ModelWriter::experts(int64_t count, int64_t size) {
  matrix("ffn_gate_inp", {count, hidden()});
  matrix("ffn_gate_exps", {count, size, hidden()});
  matrix("ffn_up_exps", {count, size, hidden()});
  matrix("ffn_down_exps", {count, hidden(), size}, output_gain);
}

}  // namespace gatefuse::cli
