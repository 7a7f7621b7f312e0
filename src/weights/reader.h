// One layer's keys and tensors, with errors that name them.
#pragma once

#include <functional>
#include <set>

#include "gguf/file.h"
#include "ops/checker.h"

namespace gatefuse::weights {

enum class Need { optional, required };

// Throws Status::unsupported for a key that asks for a feature that is not there.
[[noreturn]] void refuse_variant(const gguf::File& file, std::string_view key, const char* feature);

class Reader {
 public:
  // Without a layer, it reads the tensors that belong to none.
  Reader(const gguf::File& file, std::string_view architecture, std::optional<int> layer = {});

  // Keys are named without the architecture's prefix. One without a value for `absent` is required.
  // An array gives each layer its own integer.
  int integer(const char* name, int least, int most, std::optional<int> absent = {}) const;
  float number(const char* name, std::optional<float> absent = {}) const;  // finite and not negative
  bool boolean(const char* name, bool absent) const;
  float multiplier(const char* name, float unused = 1) const;  // files store 0 for one that is not used
  [[noreturn]] void refuse_key(const char* name, const std::string& reason) const;
  // For a key that is not applied: refuses any value with which it would change the result.
  void require_neutral(const char* name, const char* feature,
                       const std::function<bool(const gguf::Value&)>& is_neutral) const;
  int head_size() const;  // of attention
  const gguf::File& file() const { return file_; }
  std::string key(const char* name) const { return key_prefix_ + name; }
  const gguf::Value* find(const char* name) const { return file_.find_value(key(name)); }

  // Tensors are named without "blk.N.". An optional one that is absent gives rank 0.
  bool has(std::string_view name) const;
  Tensor packed(std::string_view name, Checker::Shape shape, Need need = Need::required);
  // NAME.scale, if the file has it: f32 [matrices], the factors on the matrices of NAME.weight.
  Tensor scales(std::string_view name, int64_t matrices = 1);
  Tensor floats(std::string_view name, Checker::Shape shape, Need need);  // refuses NaN
  // Routing reads NaN as a low score, so such a router would only choose the wrong experts.
  Tensor router(Checker::Shape shape, std::string_view name = "ffn_gate_inp.weight");
  // Refuses a tensor with this prefix that was not read, since the layer would be wrong without it.
  void refuse_unread(std::string_view prefix) const;

 private:
  Tensor read(std::string_view name, Checker::Shape shape, Need need, std::span<const Type> types);
  void check_values(std::string_view name, const Tensor& tensor, bool allows_infinity) const;

  const gguf::File& file_;
  std::string key_prefix_;
  std::string tensor_prefix_;
  int layer_;
  std::set<std::string_view> read_;
};

}  // namespace gatefuse::weights
