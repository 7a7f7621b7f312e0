// Writes a GGUF file without holding its tensors: each is produced when its turn comes.
#pragma once

#include <functional>
#include <set>
#include <type_traits>

#include "gguf/header.h"

namespace gatefuse::gguf {

using Sink = std::function<void(std::span<const std::byte>)>;
// Gives all of a tensor's bytes to the sink, in pieces of any size.
using Producer = std::function<void(const Sink&)>;

// A value that owns its encoding. Its GGUF type follows from the C++ type: uint32_t{8}, 1e-6F, true, "text",
// or a vector of such.
class OwnedValue {
 public:
  template <class Number, std::enable_if_t<std::is_arithmetic_v<Number>, int> = 0>
  OwnedValue(Number number)
      : OwnedValue(Value(number_type<Number>(), std::as_bytes(std::span(&number, 1)))) {}
  OwnedValue(std::string_view text);
  OwnedValue(const std::string& text) : OwnedValue(std::string_view(text)) {}
  OwnedValue(const char* text) : OwnedValue(std::string_view(text)) {}
  OwnedValue(const Value& value) : type_(value.type()), bytes_(value.bytes().begin(), value.bytes().end()) {}
  template <class Element>
  OwnedValue(const std::vector<Element>& elements) : type_(ValueType::array) {
    start_array(OwnedValue(Element{}).type_, elements.size());
    for (const auto& element : elements) append(OwnedValue(static_cast<const Element&>(element)));
  }

  Value view() const { return {type_, bytes_}; }

 private:
  template <class Number>
  static constexpr ValueType number_type() {
    using enum ValueType;
    static_assert(sizeof(Number) <= 8);
    if (std::is_same_v<Number, bool>) return boolean;
    if (std::is_floating_point_v<Number>) return sizeof(Number) == 4 ? f32 : f64;
    constexpr std::array signed_types{i8, i16, i32, i32, i64};
    constexpr std::array unsigned_types{u8, u16, u32, u32, u64};
    return (std::is_signed_v<Number> ? signed_types : unsigned_types)[sizeof(Number) / 2];
  }
  void start_array(ValueType element_type, uint64_t size);
  void append(const OwnedValue& element);

  ValueType type_;
  std::vector<std::byte> bytes_;
};

class Writer {
 public:
  explicit Writer(uint32_t version = 3);

  // Replaces an earlier value. "general.alignment", a u32, also sets the file's alignment.
  void set(std::string_view key, OwnedValue value);
  // Shapes are row-major.
  void add_tensor(std::string_view name, Type type, std::span<const int64_t> shape, Producer producer);
  // A host view with any strides, whose memory must live until the file is written.
  void add_tensor(std::string_view name, const Tensor& tensor);

  uint64_t bytes() const;  // of the file
  void write(const Sink& sink) const;
  void write(const std::string& path) const;  // whole or not at all
  std::vector<std::byte> to_bytes() const;

 private:
  struct PendingTensor {
    std::string name;
    Type type;
    std::vector<int64_t> shape;
    uint64_t bytes;
    Producer producer;
  };
  std::vector<std::byte> header() const;

  uint32_t version_;
  uint64_t alignment_ = default_alignment;
  std::vector<std::pair<std::string, OwnedValue>> metadata_;
  std::vector<PendingTensor> tensors_;
  std::set<std::string> names_;
};

}  // namespace gatefuse::gguf
