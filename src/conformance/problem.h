// One call of an operator: its arguments in host memory, and what its results must be.
#pragma once

#include <functional>

#include "conformance/compare.h"
#include "ops/operation.h"
#include "synthetic/random.h"

namespace gatefuse::conformance {

// How an array lies on the device. On the host, where the reference reads it, it is always dense.
enum class Layout {
  dense,
  padded,    // gaps after rows, which keep 16-byte alignment
  shifted,   // dense, but aligned only to its element
  odd,       // the data and the strides are aligned only to the element
  reversed,  // negative strides
  distant,   // the entries of the first axis are over 4 GiB apart
};

struct Array {
  HostTensor content;  // before the call
  Layout layout = Layout::dense;
  bool per_token = false;  // its first axis counts tokens
  bool read = false;
  bool written = false;
};

// The arrays after a call, in the order of Problem::arrays(). Those not written are left out.
using Outputs = std::vector<HostTensor>;

// Some of a call's tokens as a call of their own, where slicing every array of tokens would not make one.
struct Subset {
  int64_t first;
  int64_t count;
  std::function<void(Operation&)> narrow;
};

// A case calls start(), then gives each view in the call its data through the methods below.
class Problem {
 public:
  explicit Problem(uint64_t seed) : random(seed) {}
  Problem(const Problem&) = delete;
  Problem& operator=(const Problem&) = delete;

  template <class Call>
  Call& start() {
    return operation_.emplace<Call>();
  }
  void constant(Tensor& argument, HostTensor content);                       // the same for all tokens
  void halves(Tensor& first, Tensor& second, HostTensor content, int axis);  // two views of one constant
  void input(Tensor& argument, HostTensor content);                          // one entry a token
  // Views that divide one input along an axis, each with its length.
  void input_parts(HostTensor content, int axis, std::initializer_list<std::pair<Tensor*, int64_t>> parts);
  void output(Tensor& argument, Type type, std::initializer_list<int64_t> shape);
  void in_place(Tensor& output, const Tensor& input);  // the two may be one argument

  // An array that arguments only look into, such as a fused panel or a cache. It takes the current layout.
  size_t array(Array array);
  using Cut = std::function<Tensor(const Tensor& whole)>;
  void view(Tensor& argument, size_t array, Cut cut = {});  // of all of it, if there is no cut

  void expect(const char* name, const Tensor& output, Matrix expected, Tolerance tolerance);
  void expect(std::function<Verdict(const Outputs&)> check) { checks_.push_back(std::move(check)); }

  const std::vector<Array>& arrays() const { return arrays_; }
  int64_t tokens() const;
  // The call, on other views of the arrays.
  Operation bind(std::span<const Tensor> views);
  Tensor result(const Outputs& outputs, const Tensor& output) const;  // nothing, if it was left out
  Verdict judge(const Outputs& outputs) const;

  synthetic::Random random;
  Layout layout = Layout::dense;  // of the arrays that are added next
  std::vector<Subset> subsets;    // if there are any, Property::batches runs these

 private:
  struct Argument {
    Tensor* view;  // within operation_
    size_t array;
    Cut cut;

    Tensor of(const Tensor& whole) const { return cut ? cut(whole) : whole; }
  };

  void add(Tensor& argument, Array whole);
  const Argument& find(const Tensor& argument) const;

  Operation operation_;
  std::vector<Array> arrays_;
  std::vector<Argument> arguments_;
  std::vector<std::function<Verdict(const Outputs&)>> checks_;
};

}  // namespace gatefuse::conformance
